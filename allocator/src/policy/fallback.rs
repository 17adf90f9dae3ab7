//! Turns to plain or pinned memory, which work everywhere, where pool or VMM memory will not do.

use super::{Backing, Result, Segment, SegmentRequest};

/// Frameworks copy between GPUs with `cudaMemcpyAsync`. Without peer access, that mishandles pool
/// and VMM memory.
pub struct IfPeerAccess<A, B> {
    pub then: A,
    pub otherwise: B,
}

impl<A: Backing, B: Backing> Backing for IfPeerAccess<A, B> {
    fn take(&self, request: SegmentRequest<'_>) -> Result<Segment> {
        if request.context.capabilities()?.full_peer_access {
            return self.then.take(request);
        }
        self.otherwise.take(SegmentRequest { vram_share: 0, ..request })
    }
}

/// Drivers before CUDA 12.2 and some containers refuse to map host pages, each with its own code,
/// and another process may have taken the VRAM. The whole segment then comes from `host`.
pub struct OrHost<A, B> {
    pub first: A,
    pub host: B,
}

impl<A: Backing, B: Backing> Backing for OrHost<A, B> {
    fn take(&self, request: SegmentRequest<'_>) -> Result<Segment> {
        let on_host = SegmentRequest { vram_share: 0, ..request };
        self.first.take(request).or_else(|_| self.host.take(on_host))
    }
}
