//! Where a segment's bytes come from. A backing only takes memory, and `policy` decides.

mod mapped;
mod plain;
mod pooled;

pub use mapped::Mapped;
pub use plain::{Managed, Pinned, Vram};
pub use pooled::Pooled;
use vramreclaim_platform::cuda::memory::Allocation;

use crate::Result;
use crate::request::{SegmentRequest, Usage};

pub trait Backing: Sync {
    /// The segment is ready for use on any stream. A failure leaves nothing taken.
    fn take(&self, request: SegmentRequest<'_>) -> Result<Segment>;
}

/// Dropping it frees the memory, which the device must have finished with.
pub struct Segment {
    pub address: usize,
    /// Its VRAM comes first, then its host memory.
    pub usage: Usage,
    _resources: Box<dyn Send + Sync>,
}

impl Segment {
    pub fn new(address: usize, usage: Usage, resources: impl Send + Sync + 'static) -> Self {
        Self { address, usage, _resources: Box::new(resources) }
    }

    fn of(allocation: Allocation, usage: Usage) -> Self {
        Self::new(allocation.address, usage, allocation)
    }
}
