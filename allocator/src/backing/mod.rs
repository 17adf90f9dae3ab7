//! Where a segment's bytes come from. A backing only takes memory, and `policy` decides.

mod mapped;
mod plain;
mod pooled;

pub use mapped::Mapped;
pub use plain::{Managed, Pinned, Vram};
pub use pooled::Pooled;
use vramreclaim_platform::cuda::memory::Allocation;
use vramreclaim_platform::cuda::vmm::{Mapping, PhysicalMemory};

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
    _resources: DriverResources,
}

#[expect(dead_code, reason = "they are held only to be dropped")]
enum DriverResources {
    Allocation(Allocation),
    Mappings(Vec<(Mapping, PhysicalMemory)>),
}

impl Segment {
    fn new(allocation: Allocation, usage: Usage) -> Self {
        Self {
            address: allocation.address,
            usage,
            _resources: DriverResources::Allocation(allocation),
        }
    }
}
