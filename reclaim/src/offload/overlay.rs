//! A file that stands in for the pages of an allocation, at the same addresses, so that whatever
//! points into it carries on. The allocation's owner must call [`end`] as part of freeing it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::{io, mem};

use memmap2::{MmapMut, MmapOptions};
use parking_lot::Mutex;
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};
use vramreclaim_platform::host::pages;

use super::OffloadedBytes;

/// An overlay splits a mapping in three.
pub const MAPPINGS_EACH: usize = 2;

struct Overlay {
    allocation: Range<usize>,
    /// `None` once ordinary pages stand there again, which are still a mapping of their own.
    parked: Option<OffloadedBytes>,
}

/// By the address of the allocation.
static OVERLAYS: Mutex<BTreeMap<usize, Overlay>> = Mutex::new(BTreeMap::new());

pub fn is_parked(allocation: usize) -> bool {
    OVERLAYS.lock().get(&allocation).is_some_and(|overlay| overlay.parked.is_some())
}

/// Pages that are ready to take the place of an allocation's, once they have been filled.
pub struct Replacement {
    pub mapping: MmapMut,
    is_file: bool,
}

impl Replacement {
    pub fn on_file(file: &File, offset: usize, bytes: usize) -> io::Result<Self> {
        let mut options = MmapOptions::new();
        options.offset(offset as u64).len(bytes).no_reserve_swap();
        // SAFETY: the file has no name, so no one else can change it.
        Ok(Self { mapping: unsafe { options.map_copy(file) }?, is_file: true })
    }

    pub fn in_ram(bytes: usize) -> io::Result<Self> {
        let mapping = MmapMut::map_anon(bytes)?;
        pages::prefer_huge(mapping.as_ptr().addr(), bytes);
        Ok(Self { mapping, is_file: false })
    }

    /// Replaces the whole pages inside `allocation` in one step, or leaves them as they are.
    ///
    /// # Safety
    /// The replacement must hold what those pages do. They must be private memory that no one is
    /// writing, and [`end`] must be called before they are freed.
    pub unsafe fn install(self, allocation: Range<usize>) -> io::Result<()> {
        let (pages, from) = (pages::interior(allocation.clone()), self.mapping.as_ptr().cast_mut());
        assert_eq!(pages.len(), self.mapping.len());
        let (bytes, flags) = (pages.len(), MremapFlags::MAYMOVE);
        // SAFETY: the caller vouches that only the backing changes.
        unsafe { mm::mremap_fixed(from.cast(), bytes, bytes, flags, pages.start as _) }?;
        mem::forget(self.mapping);
        let parked = self.is_file.then(|| OffloadedBytes::on_file(allocation.clone()));
        OVERLAYS.lock().insert(allocation.start, Overlay { allocation, parked });
        Ok(())
    }
}

/// Puts back ordinary pages, which is what an allocator expects to be given. If that fails, the
/// allocation must be leaked.
///
/// # Safety
/// The allocation must not have been freed yet, and nothing may read it again.
pub unsafe fn end(allocation: usize) -> io::Result<()> {
    let Some(overlay) = OVERLAYS.lock().remove(&allocation) else { return Ok(()) };
    let pages = pages::interior(overlay.allocation);
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
    // SAFETY: the pages are the caller's, who is done with what they hold.
    unsafe { mm::mmap_anonymous(pages.start as _, pages.len(), access, flags) }?;
    Ok(())
}

/// The size of an allocation that has an overlay.
pub fn allocation_bytes(allocation: usize) -> Option<usize> {
    OVERLAYS.lock().get(&allocation).map(|overlay| overlay.allocation.len())
}
