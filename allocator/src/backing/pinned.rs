//! `cpu`: pinned host memory, which the device reads over the bus.

use cudarc::driver::sys::CUdevice_attribute;

use super::{Backing, Placed, SegmentRequest, require_room};
use crate::Result;
use crate::driver::DriverResources;
use crate::ledger::Usage;

pub struct Pinned;

impl Backing for Pinned {
    fn needs(&self) -> (CUdevice_attribute, &'static str) {
        (CUdevice_attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, "unified addressing")
    }

    fn take(&self, order: &SegmentRequest, resources: &mut DriverResources) -> Result<Placed> {
        let bytes = order.request.bytes;
        require_room(bytes, order.host_room())?;
        let address = resources.take_pinned(order.context, bytes)?;
        Ok((address, Usage::split(0, bytes)))
    }
}
