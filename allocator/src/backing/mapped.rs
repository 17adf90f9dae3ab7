//! One range of addresses: the request's share of VRAM, followed by host memory.

use vramreclaim_platform::cuda::memory::Location;
use vramreclaim_platform::cuda::vmm::{AddressRange, Mapping, PhysicalMemory};

use super::{Backing, Result, Segment, SegmentRequest, Usage};

pub struct Mapped;

impl Backing for Mapped {
    fn take(&self, request: SegmentRequest<'_>) -> Result<Segment> {
        let SegmentRequest { context, bytes, vram_share, .. } = request;
        let (range, mut mappings) = (AddressRange::reserve(context, bytes)?, Vec::new());
        let parts = [(Location::Device, 0..vram_share), (Location::Host, vram_share..bytes)];
        for (location, part) in parts.into_iter().filter(|(_, part)| !part.is_empty()) {
            let memory = PhysicalMemory::new(context, location, part.len())?;
            mappings.push((Mapping::new(context, &range, part.start, &memory)?, memory));
        }
        Ok(Segment::new(range.start, Usage::split(vram_share, bytes - vram_share), mappings))
    }
}
