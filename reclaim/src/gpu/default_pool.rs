//! Each device's default stream-ordered pool, which any library in the process may draw from.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use cudarc::driver::sys::{CUmemPool_attribute as Attribute, CUmemoryPool};
use vramreclaim_allocator::Code;

use super::driver::{Context, Error, Result, call};

pub struct DefaultPool<'a> {
    handle: CUmemoryPool,
    context: &'a Context,
}

impl<'a> DefaultPool<'a> {
    /// `None` where the device or the driver has no pools.
    pub fn of(context: &'a Context) -> Result<Option<Self>> {
        let mut handle = null_mut();
        // SAFETY: the only pointer is to a local.
        match unsafe { call!(cuDeviceGetDefaultMemPool(&mut handle, context.device)) } {
            Ok(()) => Ok(Some(Self { handle, context })),
            Err(Error::MissingSymbol(_) | Error::Failed(_, Code::NOT_SUPPORTED)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn unused_bytes(&self) -> Result<u64> {
        let used = self.bytes(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        Ok(self.bytes(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?.saturating_sub(used))
    }

    pub fn trim(&self) -> Result<()> {
        if self.bytes(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)? == 0 {
            return Ok(());
        }
        // A free is queued on a stream, and the pool lets go only of those the host has seen end.
        self.context.synchronize()?;
        // SAFETY: a default pool lives as long as the process, and only its unused memory goes.
        unsafe { call!(cuMemPoolTrimTo(self.handle, 0)) }
    }

    fn bytes(&self, attribute: Attribute) -> Result<u64> {
        let mut bytes = 0u64;
        // SAFETY: the driver writes 64 bits for both of the attributes that this file reads.
        unsafe { call!(cuMemPoolGetAttribute(self.handle, attribute, (&raw mut bytes).cast())) }?;
        Ok(bytes)
    }
}
