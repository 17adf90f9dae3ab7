//! The backings that are one call to the driver.

use vramreclaim_platform::cuda::memory::{Allocation, Location};

use super::{Backing, Result, Segment, SegmentRequest, Usage};

pub struct Vram;

impl Backing for Vram {
    fn take(&self, SegmentRequest { context, bytes, .. }: SegmentRequest<'_>) -> Result<Segment> {
        Ok(Segment::of(Allocation::vram(context, bytes)?, Usage::split(bytes, 0)))
    }
}

/// Host memory, which the device reads over the bus.
pub struct Pinned;

impl Backing for Pinned {
    fn take(&self, SegmentRequest { context, bytes, .. }: SegmentRequest<'_>) -> Result<Segment> {
        Ok(Segment::of(Allocation::pinned(context, bytes)?, Usage::split(0, bytes)))
    }
}

/// The driver moves pages between the device and the host as they are touched.
pub struct Managed;

impl Backing for Managed {
    fn take(&self, request: SegmentRequest<'_>) -> Result<Segment> {
        let SegmentRequest { context, bytes, vram_allowance, .. } = request;
        let preferred = if bytes <= vram_allowance { Location::Device } else { Location::Host };
        let usage = Usage { managed_bytes: bytes, ..Usage::default() };
        Ok(Segment::of(Allocation::managed(context, bytes, preferred)?, usage))
    }
}
