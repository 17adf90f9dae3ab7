//! Where a segment's bytes come from. A backing only takes memory, and `policy` decides.

mod mapped;
mod paged;
mod plain;
mod pooled;

pub use mapped::Mapped;
pub use paged::Paged;
pub use plain::{Managed, Pinned, Vram};
pub use pooled::Pooled;
use vramreclaim_platform::cuda::memory::Allocation;

use std::ops::Range;

use crate::Result;
use crate::pager::{self, PagedRange};
use crate::request::{SegmentRequest, Usage};

pub trait Backing: Sync {
    /// The segment is ready for use on any stream. A failure leaves nothing taken.
    fn take(&self, request: SegmentRequest<'_>) -> Result<Segment>;
}

/// Dropping it frees the memory, which the device must have finished with.
pub struct Segment {
    pub address: usize,
    layout: Layout,
    _resources: Box<dyn Send + Sync>,
}

enum Layout {
    /// Its VRAM comes first, then its host memory.
    Fixed(Usage),
    /// The pager knows where each chunk is.
    Paged { end: usize },
}

impl Segment {
    pub fn new(address: usize, usage: Usage, resources: impl Send + Sync + 'static) -> Self {
        Self { address, layout: Layout::Fixed(usage), _resources: Box::new(resources) }
    }

    fn paged(range: PagedRange) -> Self {
        let Range { start: address, end } = range.addresses();
        Self { address, layout: Layout::Paged { end }, _resources: Box::new(range) }
    }

    /// Where its bytes are, as far as they lie in `range`.
    pub fn residency(&self, range: Range<usize>) -> Usage {
        let start = self.address;
        let overlap =
            |from: usize, bytes| range.end.min(from + bytes).saturating_sub(range.start.max(from));
        match self.layout {
            Layout::Fixed(Usage { vram_bytes, host_bytes, managed_bytes }) => Usage {
                vram_bytes: overlap(start, vram_bytes),
                host_bytes: overlap(start + vram_bytes, host_bytes),
                managed_bytes: overlap(start, managed_bytes),
            },
            Layout::Paged { end } => pager::residency(range.start.max(start)..range.end.min(end)),
        }
    }

    fn of(allocation: Allocation, usage: Usage) -> Self {
        Self::new(allocation.address, usage, allocation)
    }
}
