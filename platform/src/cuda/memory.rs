//! Plain, managed and pinned memory.

use std::ops::Range;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUmem_advise::*};
use memmap2::MmapMut;

use super::loader::cuda;
use super::{Context, Guard, Result};

const CPU_DEVICE: i32 = -1;

/// Which side of the bus, seen from a context's device.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Location {
    Device,
    Host,
}

/// Memory that is freed when this is dropped. The device must have finished with it by then.
pub struct Allocation {
    pub address: usize,
    pub(super) _guard: Guard,
}

impl Allocation {
    pub fn vram(context: &Context, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the only pointer is to a local.
        unsafe { cuda!(cuMemAlloc_v2(&mut address, bytes)) }
            .map(|()| Self::owning(context, address))
    }

    pub fn managed(context: &Context, bytes: usize, preferred: Location) -> Result<Self> {
        let (mut address, device) = (0, context.device() as i32);
        let any_stream = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: the only pointer is to a local.
        unsafe { cuda!(cuMemAllocManaged(&mut address, bytes, any_stream)) }?;
        // SAFETY: it concerns the range just allocated, which works without the advice too.
        let advise = |advice, to| unsafe { cuda!(cuMemAdvise(address, bytes, advice, to)) }.ok();
        if preferred == Location::Device {
            advise(CU_MEM_ADVISE_SET_PREFERRED_LOCATION, device);
        } else {
            advise(CU_MEM_ADVISE_SET_PREFERRED_LOCATION, CPU_DEVICE);
            advise(CU_MEM_ADVISE_SET_ACCESSED_BY, device);
        }
        Ok(Self::owning(context, address))
    }

    /// Host memory that every device can address.
    pub fn pinned(context: &Context, bytes: usize) -> Result<Self> {
        let mut address = null_mut();
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the only pointer is to a local.
        unsafe { cuda!(cuMemHostAlloc(&mut address, bytes, flags)) }?;
        let address = address as usize;
        // SAFETY: the guard alone owns the memory.
        let free = move || unsafe { cuda!(cuMemFreeHost(address as _)) };
        Ok(Self { address, _guard: Guard::new(context, free) })
    }

    fn owning(context: &Context, address: u64) -> Self {
        // SAFETY: the guard alone owns the memory.
        let free = move || unsafe { cuda!(cuMemFree_v2(address)) };
        Self { address: address as usize, _guard: Guard::new(context, free) }
    }
}

/// Pins the pages if the driver will. They stay mapped until the guard has unpinned them.
pub(crate) fn register(context: &Context, mut pages: MmapMut) -> Guard {
    // SAFETY: the guard owns the pages.
    unsafe {
        let pinned = cuda!(cuMemHostRegister_v2(pages.as_mut_ptr().cast(), pages.len(), 0));
        Guard::new(context, move || match pinned {
            Ok(()) => cuda!(cuMemHostUnregister(pages.as_mut_ptr().cast())),
            Err(_) => Ok(()),
        })
    }
}

/// The device's free and total bytes.
pub fn free_and_total(_: &Context) -> Result<(usize, usize)> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe { cuda!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| (free, total))
}

/// The bounds of the allocation that an address on the device lies in.
pub fn allocation_at(_: &Context, address: usize) -> Option<Range<usize>> {
    let (mut start, mut bytes) = (0, 0);
    // SAFETY: the pointers are to locals, and the address is only looked up.
    unsafe { cuda!(cuMemGetAddressRange_v2(&mut start, &mut bytes, address as u64)) }.ok()?;
    Some(start as usize..start as usize + bytes)
}

/// Whether this host address is pinned or mapped for a device.
pub fn is_registered(address: usize) -> bool {
    let (mut kind, wanted) = (0u32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
    // SAFETY: that attribute is 32 bits wide, and the address is only looked up.
    unsafe { cuda!(cuPointerGetAttribute((&raw mut kind).cast(), wanted, address as u64)) }.is_ok()
}

pub(super) fn on_device(device: u32) -> sys::CUmemLocation {
    let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    sys::CUmemLocation { type_, id: device as i32 }
}

/// Once torch has enabled peer access, it expects that to cover all that it allocates.
pub(super) fn access_for_peers(context: &Context) -> Result<Vec<sys::CUmemAccessDesc>> {
    Ok(context.capabilities()?.peers.iter().copied().map(access_for).collect())
}

pub(super) fn access_for(device: u32) -> sys::CUmemAccessDesc {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    sys::CUmemAccessDesc { location: on_device(device), flags }
}
