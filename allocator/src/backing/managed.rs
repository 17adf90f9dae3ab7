//! `managed`: the driver moves pages between the device and the host as they are touched.

use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::sys::CUdevice_attribute;

use super::{Backing, Order, Placed, require_room};
use crate::Result;
use crate::driver::{Holding, Place};
use crate::segments::Usage;

pub struct Managed;

/// The most room seen since no managed memory was held.
///
/// Untouched pages take up no room yet, so the room left now would let them add up without end.
static CEILING: AtomicUsize = AtomicUsize::new(0);

impl Backing for Managed {
    fn needs(&self) -> (CUdevice_attribute, &'static str) {
        (
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
            "paging of managed memory",
        )
    }

    fn take(&self, order: &Order, holding: &mut Holding) -> Result<Placed> {
        let (bytes, held) = (order.request.bytes, order.held_in_all.managed_bytes);
        let (free_vram, _) = order.context.vram()?;
        let allowance = order.vram_allowance();
        let room = free_vram.min(allowance) + order.host_room();
        if held == 0 {
            CEILING.store(0, Ordering::Relaxed);
        }
        let ceiling = CEILING.fetch_max(room, Ordering::Relaxed).max(room);
        require_room(bytes, room.min(ceiling.saturating_sub(held)))?;

        let home = if bytes <= allowance { Place::Vram } else { Place::Host };
        let address = holding.take_managed(order.context, bytes, home)?;
        Ok((address, Usage { managed_bytes: bytes, ..Usage::default() }))
    }
}
