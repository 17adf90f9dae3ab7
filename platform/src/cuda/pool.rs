//! Stream-ordered pools.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUmemPool_attribute::*};

use super::loader::cuda;
use super::memory::{Allocation, access_for_peers, on_device};
use super::stream::Stream;
use super::{Code, Context, Guard, Result, device};

/// A pool of our own, and a stream on which nothing but its calls is queued.
pub struct Pool {
    handle: usize,
    stream: Stream,
    _guard: Guard,
}

impl Pool {
    pub fn new(context: &Context) -> Result<Self> {
        let (mut pool, peers) = (null_mut(), access_for_peers(context)?);
        // SAFETY: zero is valid for every property, the pointers are to locals, and the guard
        // alone owns the pool.
        unsafe {
            let properties = sys::CUmemPoolProps {
                allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
                location: on_device(context.device()),
                ..std::mem::zeroed()
            };
            cuda!(cuMemPoolCreate(&mut pool, &properties))?;
            let handle = pool as usize;
            let _guard = Guard::new(context, move || cuda!(cuMemPoolDestroy(handle as _)));
            if !peers.is_empty() {
                cuda!(cuMemPoolSetAccess(pool, peers.as_ptr(), peers.len()))?;
            }
            Ok(Self { handle, stream: Stream::new(context)?, _guard })
        }
    }

    /// The memory is ready for any stream, and goes back to the driver when it is dropped.
    pub fn allocate(&'static self, context: &Context, bytes: usize) -> Result<Allocation> {
        let (mut address, stream) = (0, self.stream.handle);
        // SAFETY: the pool and its stream are never destroyed, and the pointer is to a local.
        unsafe {
            cuda!(cuMemAllocFromPoolAsync(&mut address, bytes, self.handle as _, stream as _))
        }
        .inspect_err(|_| drop(self.trim()))?;
        let mut is_freed = false;
        let free = move || {
            if !is_freed {
                // SAFETY: the guard alone owns the memory, and frees it once.
                unsafe { cuda!(cuMemFreeAsync(address, stream as _)) }?;
                is_freed = true;
            }
            self.trim()
        };
        let allocation =
            Allocation { address: address as usize, _guard: Guard::new(context, free) };
        self.stream.synchronize().map(|()| allocation)
    }

    fn trim(&self) -> Result<()> {
        self.stream.synchronize()?;
        // SAFETY: only unused memory goes.
        unsafe { cuda!(cuMemPoolTrimTo(self.handle as _, 0)) }
    }
}

/// The unused bytes in the device's default pool, which any library in the process may draw from.
pub fn unused_in_default(context: &Context) -> Result<u64> {
    let Some(pool) = default_pool(context)? else { return Ok(0) };
    let used = bytes(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
    Ok(bytes(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?.saturating_sub(used))
}

pub fn trim_default(context: &Context) -> Result<()> {
    if let Some(pool) = default_pool(context)?
        && bytes(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)? > 0
    {
        // A free is queued on a stream, and the pool lets go only of those the host has seen end.
        context.synchronize()?;
        // SAFETY: a default pool lives as long as the process, and only its unused memory goes.
        unsafe { cuda!(cuMemPoolTrimTo(pool, 0)) }?;
    }
    Ok(())
}

/// `None` where the device or the driver has no pools.
fn default_pool(context: &Context) -> Result<Option<sys::CUmemoryPool>> {
    let (mut pool, device) = (null_mut(), device::handle(context.device())?);
    // SAFETY: the only pointer is to a local.
    match unsafe { cuda!(cuDeviceGetDefaultMemPool(&mut pool, device)) } {
        Err(error) if error.code() == Code::NOT_SUPPORTED => Ok(None),
        found => found.map(|()| Some(pool)),
    }
}

fn bytes(pool: sys::CUmemoryPool, attribute: sys::CUmemPool_attribute) -> Result<u64> {
    let mut bytes = 0u64;
    // SAFETY: the driver writes 64 bits for both of the attributes that this file reads.
    unsafe { cuda!(cuMemPoolGetAttribute(pool, attribute, (&raw mut bytes).cast())) }
        .map(|()| bytes)
}
