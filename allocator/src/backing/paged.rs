//! Chunks that the pager can move: the request's share of VRAM, followed by host memory.

use super::{Backing, Result, Segment, SegmentRequest};
use crate::pager::PagedRange;

pub struct Paged;

impl Backing for Paged {
    fn take(&self, request: SegmentRequest<'_>) -> Result<Segment> {
        let range = PagedRange::new(request.context, request.bytes, request.vram_share)?;
        Ok(Segment::paged(range))
    }
}
