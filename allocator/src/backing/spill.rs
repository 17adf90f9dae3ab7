//! `spill`: plain VRAM while it lasts, then host memory mapped for the device.
//!
//! What spills decides the speed. Weights cross the bus once a step, but activations are read and
//! written many times, and they are allocated last. So the last of the VRAM is kept for them.

use cudarc::driver::sys::CUdevice_attribute;

use super::{Backing, Pinned, Placed, SegmentRequest, require_room};
use crate::driver::DriverResources;
use crate::ledger::{PAGE_BYTES, Usage};
use crate::torch::operators;
use crate::{Error, Result};

pub struct Spill;

/// Left to cuBLAS, cuDNN and kernel loading, which cannot spill.
fn native_reserve(total_vram: usize) -> usize {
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
fn vram_share(order: &SegmentRequest) -> Result<usize> {
    let bytes = order.request.bytes;
    let (free, total) = order.context.vram()?;
    let room = free.saturating_sub(native_reserve(total)).min(order.vram_allowance());
    let usable = order.request.vram_limit.unwrap_or(total).min(total);
    let reserve = if bytes == PAGE_BYTES || bytes <= room.saturating_sub(working_reserve(usable)) {
        0
    } else if operators::torch_is_storing() {
        working_reserve(usable)
    } else {
        small_reserve(usable)
    };
    Ok(room.saturating_sub(reserve))
}

impl Backing for Spill {
    fn needs(&self) -> (CUdevice_attribute, &'static str) {
        Pinned.needs()
    }

    fn take(&self, order: &SegmentRequest, resources: &mut DriverResources) -> Result<Placed> {
        let bytes = order.request.bytes;
        let mut share = vram_share(order)?;
        if bytes <= share {
            match resources.take_vram(order.context, bytes) {
                Err(Error::DeviceFull) => share = 0,
                taken => return Ok((taken?, Usage::split(bytes, 0))),
            }
        }
        // The cache above may hold idle VRAM, and a refusal makes it let go. Once the work has
        // spilled anyway, refusing would only empty that cache at every step.
        if !order.request.is_last_try && order.held_on_device.host_bytes == 0 {
            return Err(Error::DeviceFull);
        }
        take_with_host_memory(order, resources, share / PAGE_BYTES * PAGE_BYTES)
    }
}

/// A segment that is host memory, but for its first `vram_bytes`.
pub fn take_with_host_memory(
    order: &SegmentRequest,
    resources: &mut DriverResources,
    vram_bytes: usize,
) -> Result<Placed> {
    if !order.context.has_full_peer_access()? {
        return Pinned.take(order, resources);
    }
    let host_bytes = order.request.bytes - vram_bytes;
    require_room(host_bytes, order.host_room())?;
    match resources.take_mapped(order.context, vram_bytes, host_bytes) {
        // Drivers before CUDA 12.2 and some containers refuse host pages, each with its own code,
        // and another process may have taken the VRAM. Pinned memory needs neither.
        Err(_) => {
            resources.release(order.context)?;
            Pinned.take(order, resources)
        }
        Ok(address) => Ok((address, Usage::split(vram_bytes, host_bytes))),
    }
}
