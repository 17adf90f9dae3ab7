//! The CUDA driver. Nothing here starts it or creates a context: starting it would break `fork`,
//! and a context takes hundreds of MiB.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::null_mut;

use cudarc::driver::sys;
use pyo3::PyErr;
use vramreclaim_allocator::Code;
use vramreclaim_allocator::entry_point::Missing;

use crate::error::ReclaimError;

macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        use vramreclaim_allocator::{call_driver, entry_point::Loading};
        call_driver!(Loading::Never, $function($($argument),*))
            .map_err($crate::gpu::driver::Error::from)
            .and_then(|code| $crate::gpu::driver::check(stringify!($function), code))
    }};
}

pub(crate) use call;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("CUDA has not started in this process")]
    NotStarted,
    #[error("the NVIDIA driver is too old to have {0}")]
    MissingSymbol(&'static str),
    #[error("{0} failed with {1}")]
    Failed(&'static str, Code),
}

impl Error {
    /// Whether a kernel has faulted, after which every call in the context fails for good.
    pub fn is_fatal(&self) -> bool {
        matches!(self, Self::Failed(_, code) if code.is_fatal())
    }
}

impl From<Missing> for Error {
    fn from(missing: Missing) -> Self {
        match missing {
            Missing::Driver => Self::NotStarted,
            Missing::Symbol(name) => Self::MissingSymbol(name),
        }
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        ReclaimError::new_err(error.to_string())
    }
}

pub type Result<T> = std::result::Result<T, Error>;

pub fn check(call: &'static str, code: Code) -> Result<()> {
    match code {
        Code::SUCCESS => Ok(()),
        code => Err(Error::Failed(call, code)),
    }
}

pub struct Device {
    pub index: u32,
    /// As NVML spells it.
    pub uuid: String,
    pub has_context: bool,
}

/// `None` until something else in this process has started CUDA.
pub fn devices() -> Option<Vec<Device>> {
    let mut count = 0;
    // SAFETY: the only pointer is to a local.
    unsafe { call!(cuDeviceGetCount(&mut count)) }.ok()?;
    Some((0..count as u32).filter_map(|index| describe(index).ok()).collect())
}

/// The devices on which this process has a context.
pub fn in_use() -> impl Iterator<Item = Device> {
    devices().into_iter().flatten().filter(|device| device.has_context)
}

pub(super) fn describe(index: u32) -> Result<Device> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: the only pointer is to a local.
    unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, handle(index)?)) }?;
    let uuid = uuid::Uuid::from_bytes(uuid.bytes.map(|byte| byte as u8));
    Ok(Device { index, uuid: format!("GPU-{uuid}"), has_context: has_context(index)? })
}

fn handle(index: u32) -> Result<sys::CUdevice> {
    let mut device = 0;
    // SAFETY: the only pointer is to a local.
    unsafe { call!(cuDeviceGet(&mut device, index as i32)) }?;
    Ok(device)
}

fn has_context(index: u32) -> Result<bool> {
    let (mut flags, mut active) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe { call!(cuDevicePrimaryCtxGetState(handle(index)?, &mut flags, &mut active)) }?;
    Ok(active != 0)
}

/// Whether this host address is pinned or mapped for a device.
pub fn knows_address(address: usize) -> bool {
    let (mut kind, wanted) = (0u32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
    // SAFETY: that attribute is 32 bits wide, and the address is only looked up.
    unsafe { call!(cuPointerGetAttribute((&raw mut kind).cast(), wanted, address as u64)) }.is_ok()
}

/// A device's existing primary context, current on this thread until it is dropped.
pub struct Context {
    pub(super) device: sys::CUdevice,
    _this_thread: PhantomData<*const ()>,
}

impl Context {
    pub fn enter(index: u32) -> Result<Self> {
        if !has_context(index)? {
            return Err(Error::NotStarted);
        }
        let (device, mut context) = (handle(index)?, null_mut());
        // SAFETY: the context is pushed only while we hold a reference to it.
        unsafe {
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(cuCtxPushCurrent_v2(context))
                .inspect_err(|_| drop(call!(cuDevicePrimaryCtxRelease_v2(device))))?;
        }
        Ok(Self { device, _this_thread: PhantomData })
    }

    /// The bounds of the allocation that an address on this device lies in.
    pub fn allocation_at(&self, address: usize) -> Option<Range<usize>> {
        let (mut start, mut bytes) = (0, 0);
        // SAFETY: the context is current, the pointers are to locals, and the address is only looked up.
        unsafe { call!(cuMemGetAddressRange_v2(&mut start, &mut bytes, address as u64)) }.ok()?;
        Some(start as usize..start as usize + bytes)
    }

    /// Waits for all of this process's work on the device.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the context is current.
        unsafe { call!(cuCtxSynchronize()) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: undoes `enter`, on the same thread.
        unsafe {
            call!(cuCtxPopCurrent_v2(&mut null_mut())).ok();
            call!(cuDevicePrimaryCtxRelease_v2(self.device)).ok();
        }
    }
}
