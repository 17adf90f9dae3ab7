//! `spill`: plain VRAM while it lasts, then host memory mapped for the device.
//!
//! What spills decides the speed. Weights cross the bus once a step, but activations are read and
//! written many times, and they are allocated last. So the last of the VRAM is kept for them.

use vramreclaim_platform::cuda::memory;
use vramreclaim_platform::cuda::vmm::PAGE_BYTES;

use super::{Backing, Error, Result, Segment, SegmentRequest};
use crate::torch::operators;

pub struct Spill<B> {
    pub vram: B,
    pub host: &'static dyn Backing,
}

impl<B: Backing> Backing for Spill<B> {
    fn take(&self, request: SegmentRequest<'_>) -> Result<Segment> {
        let mut share = vram_share(&request)?;
        if request.bytes <= share {
            match self.vram.take(request) {
                Err(Error::DeviceFull) => share = 0,
                taken => return taken,
            }
        }
        // The cache above may hold idle VRAM, and a refusal makes it let go. Once the work has
        // spilled anyway, refusing would only empty that cache at every step.
        if !request.is_last_try && request.held_on(request.context.device()).host_bytes == 0 {
            return Err(Error::DeviceFull);
        }
        self.host.take(SegmentRequest { vram_share: share / PAGE_BYTES * PAGE_BYTES, ..request })
    }
}

/// Left to cuBLAS, cuDNN and kernel loading, which cannot spill.
pub fn native_reserve(total_vram: usize) -> usize {
    (total_vram / 16).min(512 << 20)
}

/// Left to the results of operators. Too much costs a little speed, and too little costs a lot.
fn working_reserve(usable_vram: usize) -> usize {
    (usable_vram / 8).min(4 << 30)
}

/// The part of that left to one-page segments. Their small tensors are what every kernel rereads.
fn small_reserve(usable_vram: usize) -> usize {
    working_reserve(usable_vram) / 16
}

/// How much VRAM this segment may take.
fn vram_share(request: &SegmentRequest<'_>) -> Result<usize> {
    let bytes = request.bytes;
    let (free, total) = memory::free_and_total(request.context)?;
    let room = free.saturating_sub(native_reserve(total)).min(request.vram_allowance);
    let usable = request.vram_limit.unwrap_or(total).min(total);
    let reserve = if bytes == PAGE_BYTES || bytes <= room.saturating_sub(working_reserve(usable)) {
        0
    } else if operators::torch_is_storing() {
        working_reserve(usable)
    } else {
        small_reserve(usable)
    };
    Ok(room.saturating_sub(reserve))
}
