//! The sizes that trade memory against calls to the driver.
//!
//! Most scale with `peak`, the most bytes that were live at once since the last trim.

use vramreclaim_platform::cuda::vmm::PAGE_BYTES;

const MIB: usize = 1 << 20;

/// Blocks are multiples of this, as torch's are.
pub const ALIGNMENT: usize = 512;

/// Blocks up to this size have segments of their own, so that they never pin a large one.
pub const LARGEST_SMALL_BLOCK: usize = MIB;

/// Fewer pending bytes than this are not worth synchronising the device: the cache grows instead.
pub const MIN_PENDING_BYTES: usize = 8 * MIB;

const LARGEST_SHARED_SEGMENT: usize = 20 * MIB;

/// The size of a new segment. Medium blocks share one, as rounding each up would waste too much.
pub fn segment_bytes(block: usize, peak: usize) -> usize {
    let is_medium = (LARGEST_SMALL_BLOCK + 1..LARGEST_SHARED_SEGMENT / 2).contains(&block);
    let shared = if is_medium { (peak / 64).min(LARGEST_SHARED_SEGMENT) } else { 0 };
    block.max(shared).next_multiple_of(PAGE_BYTES)
}

/// The largest segment that a block may be cut from. Should the block live long, it pins it all.
pub fn largest_segment(block: usize, peak: usize) -> usize {
    block.saturating_mul(8).max(peak / 12).max(LARGEST_SHARED_SEGMENT)
}

/// How much the cache may hold before it gives up idle segments to make room for a new one.
pub fn budget(peak: usize) -> usize {
    (peak + peak / 8).max(32 * MIB)
}

/// Synchronise before a large allocation once this many freed bytes are pending. Best fit does
/// worse when it cannot see them.
pub fn max_pending_bytes(peak: usize) -> usize {
    (peak / 64).max(MIN_PENDING_BYTES)
}
