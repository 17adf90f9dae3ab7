//! Everything we ask of the CUDA driver.
#![allow(unsafe_code)]

macro_rules! cuda {
    ($function:ident($($argument:expr),*)) => {
        $crate::call_driver!($crate::entry_point::Loading::IfNeeded, $function($($argument),*))
            .map_err($crate::Error::from)
            .and_then(|code| $crate::driver::check(stringify!($function), code))
    };
}

mod memory;
mod streams;

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Mutex;

use cudarc::driver::sys::{self, CUdevice_attribute, CUstreamCaptureMode};

pub use memory::{DriverResources, Place, Pool};
pub use streams::{Capture, Event};

use crate::{Code, Error, Result};

const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

#[inline]
fn check(call: &'static str, code: Code) -> Result<()> {
    match code {
        Code::SUCCESS => Ok(()),
        Code::OUT_OF_MEMORY => Err(Error::DeviceFull),
        code => Err(Error::Driver { call, code }),
    }
}

pub fn device_count() -> Result<i32> {
    let mut count = 0;
    // SAFETY: the only pointer is to a local.
    unsafe {
        cuda!(cuInit(0))?;
        cuda!(cuDeviceGetCount(&mut count))?;
    }
    Ok(count)
}

pub fn has_attribute(device: i32, attribute: CUdevice_attribute) -> Result<bool> {
    let mut value = 0;
    // SAFETY: the only pointer is to a local.
    unsafe { cuda!(cuDeviceGetAttribute(&mut value, attribute, device)) }?;
    Ok(value != 0)
}

/// The device's primary context, which torch shares. It is retained once, for good.
fn primary_context(device: i32) -> Result<sys::CUcontext> {
    static RETAINED: Mutex<Vec<(i32, usize)>> = Mutex::new(Vec::new());
    let mut retained = RETAINED.lock()?;
    if let Some(&(_, context)) = retained.iter().find(|(known, _)| *known == device) {
        return Ok(context as sys::CUcontext);
    }
    if !(0..device_count()?).contains(&device) {
        return Err(Error::NoSuchDevice(device));
    }
    let mut context = null_mut();
    // SAFETY: the only pointer is to a local.
    unsafe { cuda!(cuDevicePrimaryCtxRetain(&mut context, device)) }?;
    retained.push((device, context as usize));
    Ok(context)
}

/// The thread's device. As with the CUDA runtime, a thread that has none is given device 0.
pub fn adopt_current_device() -> Result<i32> {
    let (mut context, mut device) = (null_mut(), 0);
    // SAFETY: the pointers are to locals, and a primary context stays valid.
    unsafe {
        cuda!(cuInit(0))?;
        cuda!(cuCtxGetCurrent(&mut context))?;
        if context.is_null() {
            cuda!(cuCtxSetCurrent(primary_context(0)?))?;
        }
        cuda!(cuCtxGetDevice(&mut device))?;
    }
    Ok(device)
}

/// Lets this thread allocate while a graph is being captured, until it is dropped.
struct RelaxedCapture {
    before: CUstreamCaptureMode,
}

impl RelaxedCapture {
    fn begin() -> Result<Self> {
        let mut before = RELAXED;
        // SAFETY: the only pointer is to a local.
        unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&mut before)) }?;
        Ok(Self { before })
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the only pointer is to a field.
        unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&mut self.before)) }.ok();
    }
}

/// Proof that a device's context is current on this thread. Dropping it restores the one before.
pub struct Context {
    pub device: i32,
    _capture: RelaxedCapture,
    _this_thread: PhantomData<*const ()>,
}

impl Context {
    pub fn enter(device: i32) -> Result<Self> {
        let context = primary_context(device)?;
        let capture = RelaxedCapture::begin()?;
        // SAFETY: a primary context stays valid.
        unsafe { cuda!(cuCtxPushCurrent_v2(context)) }?;
        Ok(Self { device, _capture: capture, _this_thread: PhantomData })
    }

    /// Waits for all work on the device.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        unsafe { cuda!(cuCtxSynchronize()) }
    }

    /// The device's free and total bytes.
    pub fn vram(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { cuda!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }

    /// Whether `cudaMemcpyAsync` can copy this device's pool and VMM memory to every other device.
    ///
    /// Without peer access it handles only plain and pinned allocations, and frameworks call it
    /// for whatever they take to be from `cudaMalloc`.
    pub fn has_full_peer_access(&self) -> Result<bool> {
        Ok(self.peers()?.len() as i32 + 1 == device_count()?)
    }

    /// The other devices that can address this one's memory.
    fn peers(&self) -> Result<Vec<i32>> {
        let mut peers = Vec::new();
        for other in (0..device_count()?).filter(|&other| other != self.device) {
            let mut can = 0;
            // SAFETY: the only pointer is to a local.
            unsafe { cuda!(cuDeviceCanAccessPeer(&mut can, other, self.device)) }?;
            peers.extend((can != 0).then_some(other));
        }
        Ok(peers)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let mut popped = null_mut();
        // SAFETY: `enter` pushed a context on this thread, and the pointer is to a local.
        unsafe { cuda!(cuCtxPopCurrent_v2(&mut popped)) }.ok();
    }
}
