//! What is asked of a backing, and where the answer's bytes are.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use vramreclaim_platform::cuda::{Context, DeviceId};

/// What a cache asks for.
#[derive(Debug, Clone, Copy, Default)]
pub struct Request {
    pub device: DeviceId,
    pub bytes: usize,
    /// Whether the caller has nothing cached that it could free before asking again.
    pub is_last_try: bool,
    pub vram_limit: Option<usize>,
}

/// A request as it passes down a stack of policies, with all that they need to decide on it.
#[derive(Clone, Copy)]
pub struct SegmentRequest<'a> {
    pub context: &'a Context,
    /// A whole number of pages.
    pub bytes: usize,
    /// How much of a segment that is otherwise host memory should be VRAM.
    pub vram_share: usize,
    pub is_last_try: bool,
    pub vram_limit: Option<usize>,
    /// How much more VRAM that limit allows.
    pub vram_allowance: usize,
    /// What counts towards that limit.
    pub vram_held: usize,
    /// What caches hold already.
    pub held: &'a BTreeMap<DeviceId, Usage>,
    /// All the host memory in the ledger.
    pub pinned_bytes: usize,
}

impl SegmentRequest<'_> {
    pub fn held_on(&self, device: DeviceId) -> Usage {
        self.held.get(&device).copied().unwrap_or_default()
    }
}

/// Bytes by where they are.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Usage {
    pub vram_bytes: usize,
    pub host_bytes: usize,
    /// On either side: only the driver knows.
    pub managed_bytes: usize,
}

impl Usage {
    pub(crate) fn split(vram_bytes: usize, host_bytes: usize) -> Self {
        Self { vram_bytes, host_bytes, managed_bytes: 0 }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.vram_bytes += other.vram_bytes;
        self.host_bytes += other.host_bytes;
        self.managed_bytes += other.managed_bytes;
    }
}
