//! The driver's ways to take memory, and to give it back.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUmem_advise, CUmemLocationType};

use super::Context;
use crate::Result;

const CPU_DEVICE: i32 = -1;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Vram,
    Host,
}

/// A stream-ordered pool, and a stream on which nothing but its own calls is queued.
#[derive(Clone, Copy)]
pub struct Pool {
    handle: usize,
    stream: usize,
}

enum Resource {
    Allocation(u64),
    Pinned(usize),
    Pooled(u64, Pool),
    /// What a pool keeps after a free.
    PoolSlack(Pool),
    Addresses(u64, usize),
    Physical(u64),
    Mapping(u64, usize),
}

/// What has been taken from the driver for one segment.
///
/// Each step is noted as it succeeds and crossed out as it is undone, so a failure halfway through
/// either direction loses nothing.
#[derive(Default)]
pub struct DriverResources(Vec<Resource>);

fn on_device(id: i32) -> sys::CUmemLocation {
    let type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    sys::CUmemLocation { type_, id }
}

fn access_for(devices: Vec<i32>) -> Vec<sys::CUmemAccessDesc> {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let locations = devices.into_iter().map(on_device);
    locations.map(|location| sys::CUmemAccessDesc { location, flags }).collect()
}

impl Pool {
    pub fn create(context: &Context) -> Result<Self> {
        let (mut pool, mut stream) = (null_mut(), null_mut());
        let peers = access_for(context.peers()?);
        // SAFETY: zero is valid for every property, and the pointers are to locals.
        unsafe {
            let properties = sys::CUmemPoolProps {
                allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
                location: on_device(context.device),
                ..std::mem::zeroed()
            };
            cuda!(cuMemPoolCreate(&mut pool, &properties))?;
            let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            let shared = match peers.len() {
                0 => Ok(()),
                count => cuda!(cuMemPoolSetAccess(pool, peers.as_ptr(), count)),
            };
            let ready = shared.and_then(|()| cuda!(cuStreamCreate(&mut stream, non_blocking)));
            ready.inspect_err(|_| drop(cuda!(cuMemPoolDestroy(pool))))?;
        }
        Ok(Self { handle: pool as usize, stream: stream as usize })
    }
}

impl DriverResources {
    pub fn take_vram(&mut self, _: &Context, bytes: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: the only pointer is to a local.
        unsafe { cuda!(cuMemAlloc_v2(&mut address, bytes)) }?;
        self.0.push(Resource::Allocation(address));
        Ok(address as usize)
    }

    pub fn take_managed(&mut self, context: &Context, bytes: usize, home: Place) -> Result<usize> {
        let mut address = 0;
        let any_stream = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: the only pointer is to a local.
        unsafe { cuda!(cuMemAllocManaged(&mut address, bytes, any_stream)) }?;
        self.0.push(Resource::Allocation(address));
        // The memory works without the advice, so a refusal is no reason to fail.
        let advise = |advice, device| {
            // SAFETY: it concerns the range just allocated.
            unsafe { cuda!(cuMemAdvise(address, bytes, advice, device)) }.ok();
        };
        let prefer = CUmem_advise::CU_MEM_ADVISE_SET_PREFERRED_LOCATION;
        match home {
            Place::Vram => advise(prefer, context.device),
            Place::Host => {
                advise(prefer, CPU_DEVICE);
                advise(CUmem_advise::CU_MEM_ADVISE_SET_ACCESSED_BY, context.device);
            }
        }
        Ok(address as usize)
    }

    pub fn take_pinned(&mut self, _: &Context, bytes: usize) -> Result<usize> {
        let mut address = null_mut();
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the only pointer is to a local.
        unsafe { cuda!(cuMemHostAlloc(&mut address, bytes, flags)) }?;
        self.0.push(Resource::Pinned(address as usize));
        Ok(address as usize)
    }

    /// The memory is ready for any stream when this returns.
    pub fn take_pooled(&mut self, _: &Context, bytes: usize, pool: Pool) -> Result<usize> {
        let (mut address, stream) = (0, pool.stream as sys::CUstream);
        self.0.push(Resource::PoolSlack(pool));
        // SAFETY: a pool and its stream are never destroyed, and the pointer is to a local.
        unsafe {
            cuda!(cuMemAllocFromPoolAsync(&mut address, bytes, pool.handle as _, stream))?;
            self.0.push(Resource::Pooled(address, pool));
            cuda!(cuStreamSynchronize(stream))?;
        }
        Ok(address as usize)
    }

    /// One range of addresses, with `vram_bytes` of VRAM followed by `host_bytes` of host memory.
    pub fn take_mapped(
        &mut self,
        context: &Context,
        vram_bytes: usize,
        host_bytes: usize,
    ) -> Result<usize> {
        let (mut start, bytes) = (0, vram_bytes + host_bytes);
        // SAFETY: the only pointer is to a local.
        unsafe { cuda!(cuMemAddressReserve(&mut start, bytes, 0, 0, 0)) }?;
        self.0.push(Resource::Addresses(start, bytes));

        let type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA;
        let on_host = sys::CUmemLocation { type_, id: 0 };
        if vram_bytes > 0 {
            self.map(start, vram_bytes, on_device(context.device))?;
        }
        self.map(start + vram_bytes as u64, host_bytes, on_host)?;

        // Once torch has enabled peer access, it expects that to cover all it allocates.
        let access = access_for([vec![context.device], context.peers()?].concat());
        // SAFETY: the range is mapped, and the count is the list's own.
        unsafe { cuda!(cuMemSetAccess(start, bytes, access.as_ptr(), access.len())) }?;
        Ok(start as usize)
    }

    fn map(&mut self, address: u64, bytes: usize, location: sys::CUmemLocation) -> Result<()> {
        let mut physical = 0;
        // SAFETY: zero is valid for every property, and the addresses are reserved and unmapped.
        unsafe {
            let properties = sys::CUmemAllocationProp {
                type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
                location,
                ..std::mem::zeroed()
            };
            cuda!(cuMemCreate(&mut physical, bytes, &properties, 0))?;
            self.0.push(Resource::Physical(physical));
            cuda!(cuMemMap(address, bytes, 0, physical, 0))?;
        }
        self.0.push(Resource::Mapping(address, bytes));
        Ok(())
    }

    /// Undoes every step, last first. The device must have finished with the memory.
    pub fn release(&mut self, _: &Context) -> Result<()> {
        while let Some(resource) = self.0.last() {
            // SAFETY: each resource came from the driver, and is crossed out once it is released.
            unsafe {
                match *resource {
                    Resource::Allocation(address) => cuda!(cuMemFree_v2(address)),
                    Resource::Pinned(address) => cuda!(cuMemFreeHost(address as _)),
                    Resource::Pooled(address, pool) => {
                        cuda!(cuMemFreeAsync(address, pool.stream as _))
                    }
                    Resource::PoolSlack(pool) => cuda!(cuStreamSynchronize(pool.stream as _))
                        .and_then(|()| cuda!(cuMemPoolTrimTo(pool.handle as _, 0))),
                    Resource::Addresses(start, bytes) => cuda!(cuMemAddressFree(start, bytes)),
                    Resource::Physical(handle) => cuda!(cuMemRelease(handle)),
                    Resource::Mapping(address, bytes) => cuda!(cuMemUnmap(address, bytes)),
                }
            }?;
            self.0.pop();
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
