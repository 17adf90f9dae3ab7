//! `async`: a stream-ordered driver pool. It is our own, since JAX and TensorFlow tune the default.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Mutex;

use cudarc::driver::sys::CUdevice_attribute;

use super::{Backing, Placed, SegmentRequest};
use crate::driver::{DriverResources, Pool};
use crate::ledger::Usage;
use crate::{Error, Result};

pub struct Pooled;

static POOLS: Mutex<BTreeMap<i32, Pool>> = Mutex::new(BTreeMap::new());

impl Backing for Pooled {
    fn needs(&self) -> (CUdevice_attribute, &'static str) {
        (
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
            "stream-ordered memory pools",
        )
    }

    fn take(&self, order: &SegmentRequest, resources: &mut DriverResources) -> Result<Placed> {
        let bytes = order.request.bytes;
        if bytes > order.vram_allowance() {
            return Err(Error::OverLimit);
        }
        if !order.context.has_full_peer_access()? {
            return Ok((resources.take_vram(order.context, bytes)?, Usage::split(bytes, 0)));
        }
        let pool = match POOLS.lock()?.entry(order.context.device) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => *slot.insert(Pool::create(order.context)?),
        };
        let address = resources.take_pooled(order.context, bytes, pool)?;
        Ok((address, Usage::split(bytes, 0)))
    }
}
