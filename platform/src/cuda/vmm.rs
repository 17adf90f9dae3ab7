//! Virtual memory management: addresses and physical memory, and mappings between the two.
//!
//! The three may be dropped in any order. Every size and offset is a multiple of [`PAGE_BYTES`].

use std::sync::Arc;

use cudarc::driver::sys;

use super::loader::cuda;
use super::memory::{Location, access_for, access_for_peers, on_device};
use super::{Code, Context, Error, Guard, Result};

/// The GPU's page.
pub const PAGE_BYTES: usize = 2 << 20;

/// Reserved addresses, which fault where nothing is mapped.
pub struct AddressRange {
    pub start: usize,
    pub bytes: usize,
    _guard: Guard,
}

impl AddressRange {
    pub fn reserve(context: &Context, bytes: usize) -> Result<Arc<Self>> {
        let mut start = 0;
        // SAFETY: the only pointer is to a local.
        unsafe { cuda!(cuMemAddressReserve(&mut start, bytes, 0, 0, 0)) }?;
        // SAFETY: each mapping holds the range, so none is left by then.
        let free = move || unsafe { cuda!(cuMemAddressFree(start, bytes)) };
        Ok(Arc::new(Self { start: start as usize, bytes, _guard: Guard::new(context, free) }))
    }
}

/// Bytes that have no address of their own. The driver keeps them until they are unmapped too.
pub struct PhysicalMemory {
    handle: u64,
    pub bytes: usize,
    _guard: Guard,
}

impl PhysicalMemory {
    pub fn new(context: &Context, location: Location, bytes: usize) -> Result<Self> {
        let host_node = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA;
        let is_exportable =
            location == Location::Device && context.capabilities()?.exportable_memory;
        let location = match location {
            Location::Device => on_device(context.device()),
            Location::Host => sys::CUmemLocation { type_: host_node, id: 0 },
        };
        let (mut handle, type_) = (0, sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
        // SAFETY: zero is valid for every property, and the guard alone owns the handle.
        unsafe {
            let mut properties = sys::CUmemAllocationProp { type_, location, ..std::mem::zeroed() };
            if is_exportable {
                properties.requestedHandleTypes =
                    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
            }
            cuda!(cuMemCreate(&mut handle, bytes, &properties, 0))?;
            let _guard = Guard::new(context, move || cuda!(cuMemRelease(handle)));
            Ok(Self { handle, bytes, _guard })
        }
    }
}

/// The whole of a [`PhysicalMemory`] at one address. The same memory can be mapped at several.
///
/// Unmapping does not wait: the device must have finished with these addresses.
pub struct Mapping {
    pub(super) address: u64,
    pub(super) bytes: usize,
    guard: Guard,
}

impl Mapping {
    /// Maps `memory` at `offset` in `range`, for the context's device and its peers.
    pub fn new(
        context: &Context,
        range: &Arc<AddressRange>,
        offset: usize,
        memory: &PhysicalMemory,
    ) -> Result<Self> {
        let (range, bytes) = (Arc::clone(range), memory.bytes);
        if offset.saturating_add(bytes) > range.bytes {
            return Err(Error::Failed { call: "cuMemMap", code: Code::INVALID_VALUE });
        }
        let address = (range.start + offset) as u64;
        let mut access = access_for_peers(context)?;
        access.push(access_for(context.device()));
        // SAFETY: the addresses are ours, and the driver refuses any that are mapped already. The
        // count is the list's own.
        unsafe {
            cuda!(cuMemMap(address, bytes, 0, memory.handle, 0))?;
            // The closure owns `range`, which keeps it reserved.
            let unmap = move || cuda!(cuMemUnmap((range.start + offset) as u64, bytes));
            let mapping = Self { address, bytes, guard: Guard::new(context, unmap) };
            cuda!(cuMemSetAccess(address, bytes, access.as_ptr(), access.len())).map(|()| mapping)
        }
    }

    /// Maps `memory` at addresses of its own.
    pub fn anywhere(context: &Context, memory: &PhysicalMemory) -> Result<Self> {
        Self::new(context, &AddressRange::reserve(context, memory.bytes)?, 0, memory)
    }

    /// Unmaps now, for a caller that must know the outcome. After a failure it is still mapped.
    pub fn unmap(&mut self) -> Result<()> {
        self.guard.release()
    }
}
