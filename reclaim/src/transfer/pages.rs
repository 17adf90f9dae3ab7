//! Changing what stands behind a range of addresses.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::{io, ptr};

use memmap2::{MmapMut, MmapOptions};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;

const HUGE_PAGE_BYTES: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The whole pages inside a range.
pub fn interior(address: usize, bytes: usize) -> Range<usize> {
    address.next_multiple_of(page_size())..(address + bytes) / page_size() * page_size()
}

/// Faulting in fresh memory is most of the cost of a copy, and huge pages fault 512 times less.
pub fn prefer_huge(address: usize, bytes: usize) {
    if bytes >= HUGE_PAGE_BYTES {
        let pages = interior(address, bytes);
        // SAFETY: this advice never changes what memory holds. A kernel may refuse it.
        unsafe { mm::madvise(pages.start as _, pages.len(), Advice::LinuxHugepage) }.ok();
    }
}

/// Maps a finished file privately: a write, or a forked child's, reaches only the writer, and
/// cannot fail on a full disk.
pub fn map_privately(file: &File) -> io::Result<MmapMut> {
    // SAFETY: the file has no name, so no one else can change it.
    unsafe { MmapOptions::new().no_reserve_swap().map_copy(file) }
}

/// Pages of someone's ordinary memory that a file now stands behind, at the same addresses.
/// Dropping it leaves zeroed ordinary pages, which is what an allocator expects to get back.
pub struct Overlay(Range<usize>);

impl Overlay {
    /// # Safety
    /// `file` must hold, at `offset`, what `pages` hold. They must be ordinary private memory
    /// that no one is writing, and must not be freed while the overlay lives.
    pub unsafe fn new(pages: Range<usize>, file: &File, offset: usize) -> io::Result<Self> {
        // SAFETY: the caller vouches that only the backing changes. The mapping is made elsewhere
        // first, because a fixed mapping that fails may already have removed the old one.
        unsafe {
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
            let mapped =
                mm::mmap(ptr::null_mut(), pages.len(), READ_WRITE, flags, file, offset as u64)?;
            slide(mapped as usize, &pages)?;
        }
        Ok(Self(pages))
    }

    pub fn pages(&self) -> Range<usize> {
        self.0.clone()
    }

    /// For when another overlay has taken over the pages.
    pub fn abandon(&mut self) {
        self.0 = 0..0;
    }

    /// Puts `copy`, which must equal the pages, in their place.
    pub fn replace_with(&mut self, copy: MmapMut) -> io::Result<()> {
        assert_eq!(copy.len(), self.0.len());
        let address = std::mem::ManuallyDrop::new(copy).as_ptr() as usize;
        // SAFETY: the pages are ours to replace, and `slide` takes over the copy's mapping.
        unsafe { slide(address, &self.0) }?;
        self.abandon();
        Ok(())
    }
}

impl Drop for Overlay {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // SAFETY: the pages are about to be freed, so nothing reads them again.
            unsafe {
                mm::mmap_anonymous(
                    self.0.start as _,
                    self.0.len(),
                    READ_WRITE,
                    MapFlags::PRIVATE | MapFlags::FIXED,
                )
            }
            .ok();
        }
    }
}

/// Moves the mapping at `from` over `pages` in one step, or unmaps it if that fails.
///
/// # Safety
/// The caller must own both ranges.
unsafe fn slide(from: usize, pages: &Range<usize>) -> io::Result<()> {
    // SAFETY: the caller owns both ranges.
    unsafe {
        let moved = mm::mremap_fixed(
            from as _,
            pages.len(),
            pages.len(),
            MremapFlags::MAYMOVE,
            pages.start as _,
        );
        moved.inspect_err(|_| _ = mm::munmap(from as _, pages.len()))?;
    }
    Ok(())
}
