//! `managed`: the driver moves pages between the device and the host as they are touched.

use std::collections::BTreeMap;
use std::sync::Mutex;

use cudarc::driver::sys::CUdevice_attribute;

use super::{Backing, Placed, SegmentRequest, require_room};
use crate::Result;
use crate::driver::{DriverResources, Place};
use crate::ledger::Usage;

pub struct Managed;

/// Managed memory is committed lazily, so free memory cannot bound it. It is capped at the most
/// that was seen free: in each GPU's own VRAM, and in the RAM that they all overflow to.
struct Ceilings {
    vram_bytes: BTreeMap<i32, usize>,
    host_bytes: usize,
}

static CEILINGS: Mutex<Ceilings> =
    Mutex::new(Ceilings { vram_bytes: BTreeMap::new(), host_bytes: 0 });

impl Ceilings {
    /// Raises the ceilings to what is free now, and returns the room under them for this device.
    fn room(&mut self, order: &SegmentRequest, free_vram: usize, free_host: usize) -> usize {
        let held = |device| (order.held_on)(device).managed_bytes;
        self.vram_bytes.retain(|&device, _| held(device) > 0);
        if self.vram_bytes.is_empty() {
            self.host_bytes = 0;
        }
        self.host_bytes = self.host_bytes.max(free_host);
        let own = self.vram_bytes.entry(order.context.device).or_default();
        *own = free_vram.max(*own);

        let vram_room = own.saturating_sub(held(order.context.device));
        let overflows =
            self.vram_bytes.iter().map(|(&device, &top)| held(device).saturating_sub(top));
        vram_room + self.host_bytes.saturating_sub(overflows.sum())
    }
}

impl Backing for Managed {
    fn needs(&self) -> (CUdevice_attribute, &'static str) {
        (
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
            "paging of managed memory",
        )
    }

    fn take(&self, order: &SegmentRequest, resources: &mut DriverResources) -> Result<Placed> {
        let (bytes, allowance) = (order.request.bytes, order.vram_allowance());
        let (free_vram, free_host) = (order.context.vram()?.0.min(allowance), order.host_room());
        let room = CEILINGS.lock()?.room(order, free_vram, free_host);
        require_room(bytes, room.min(free_vram + free_host))?;

        let home = if bytes <= allowance { Place::Vram } else { Place::Host };
        let address = resources.take_managed(order.context, bytes, home)?;
        Ok((address, Usage { managed_bytes: bytes, ..Usage::default() }))
    }
}
