//! This module's own allocator: a large block is a mapping of its own, and the rest is `malloc`'s.
//!
//! glibc soon takes blocks of up to 32 MiB into its heap. There a walk's growing tables would be
//! copied and leave holes, which nearly doubles their cost, and stay resident after the walk.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::{self, null_mut};

use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

const LARGE_BYTES: usize = 256 << 10;
/// No page is smaller.
const MAPPING_ALIGNMENT: usize = 4096;

/// Gives the free pages of `malloc`'s heap back to the system.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and gives back only free pages.
    unsafe {
        libc::malloc_trim(0);
    }
}

struct LargeBlocks;

#[global_allocator]
static ALLOCATOR: LargeBlocks = LargeBlocks;

fn is_mapped(layout: Layout) -> bool {
    layout.size() >= LARGE_BYTES && layout.align() <= MAPPING_ALIGNMENT
}

fn map(bytes: usize) -> *mut u8 {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    unsafe { mm::mmap_anonymous(null_mut(), bytes, access, MapFlags::PRIVATE) }
        .map_or(null_mut(), |block| block.cast())
}

// SAFETY: the layout alone decides where a block comes from, so each goes back to its source.
// A new mapping is aligned to a page, and zeroed.
unsafe impl GlobalAlloc for LargeBlocks {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        if is_mapped(layout) { map(layout.size()) } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        if is_mapped(layout) { map(layout.size()) } else { unsafe { System.alloc_zeroed(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block was made with this layout, and is not used again.
        unsafe {
            if is_mapped(layout) {
                _ = mm::munmap(block.cast(), layout.size());
            } else {
                System.dealloc(block, layout)
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, old: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the block was made with `old`, and the caller vouches for the new size.
        unsafe {
            let new = Layout::from_size_align_unchecked(bytes, old.align());
            match (is_mapped(old), is_mapped(new)) {
                (false, false) => System.realloc(block, old, bytes),
                (true, true) => mm::mremap(block.cast(), old.size(), bytes, MremapFlags::MAYMOVE)
                    .map_or(null_mut(), |block| block.cast()),
                _ => {
                    let moved = self.alloc(new);
                    if !moved.is_null() {
                        ptr::copy_nonoverlapping(block, moved, bytes.min(old.size()));
                        self.dealloc(block, old);
                    }
                    moved
                }
            }
        }
    }
}
