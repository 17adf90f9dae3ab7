//! A device's primary context, which every library in the process shares.

use std::collections::btree_map::{BTreeMap, Entry};
use std::marker::PhantomData;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUstreamCaptureMode};
use parking_lot::Mutex;

use super::device::{self, Capabilities};
use super::loader::cuda;
use super::{DeviceId, Error, Result};

/// A reference to a primary context. The driver destroys the context with its last one.
struct Retained {
    device: sys::CUdevice,
    context: usize,
}

impl Retained {
    fn new(device: DeviceId) -> Result<Self> {
        let (device, mut context) = (device::handle(device)?, null_mut());
        // SAFETY: the only pointer is to a local.
        unsafe { cuda!(cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        Ok(Self { device, context: context as usize })
    }

    /// The context, which is created if need be and never released.
    fn for_good(device: DeviceId) -> Result<usize> {
        static KEPT: Mutex<BTreeMap<DeviceId, Retained>> = Mutex::new(BTreeMap::new());
        match KEPT.lock().entry(device) {
            Entry::Occupied(kept) => Ok(kept.get().context),
            Entry::Vacant(slot) => {
                device::init()?;
                Ok(slot.insert(Self::new(device)?).context)
            }
        }
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: it gives up the reference that `new` took.
        unsafe { cuda!(cuDevicePrimaryCtxRelease_v2(self.device)) }.ok();
    }
}

/// Lets this thread allocate while a graph is being captured. Holds the mode to go back to.
struct RelaxedCapture(CUstreamCaptureMode);

impl RelaxedCapture {
    fn begin() -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the only pointer is to a local.
        unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&mut mode)) }.map(|()| Self(mode))
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the only pointer is to a field.
        unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&mut self.0)) }.ok();
    }
}

/// Proof that a device's context is current on this thread. Dropping it restores the one before.
pub struct Context {
    device: DeviceId,
    _capture: RelaxedCapture,
    _retained: Option<Retained>,
    _this_thread: PhantomData<*const ()>,
}

impl Context {
    /// Fails if the device has no context. It does not keep the context alive afterwards.
    pub fn enter_existing(device: DeviceId) -> Result<Self> {
        if !device::has_context(device)? {
            return Err(Error::NotStarted);
        }
        let retained = Retained::new(device)?;
        Self::push(device, retained.context, Some(retained))
    }

    /// The context then lives as long as the process.
    pub fn enter_or_create(device: DeviceId) -> Result<Self> {
        Self::push(device, Retained::for_good(device)?, None)
    }

    fn push(device: DeviceId, context: usize, _retained: Option<Retained>) -> Result<Self> {
        let _capture = RelaxedCapture::begin()?;
        // SAFETY: the context is retained, for good or until it is popped.
        unsafe { cuda!(cuCtxPushCurrent_v2(context as _)) }?;
        Ok(Self { device, _capture, _retained, _this_thread: PhantomData })
    }

    /// The thread's device. As with the CUDA runtime, a thread that has none is given device 0.
    pub fn current_device() -> Result<DeviceId> {
        let (mut context, mut device) = (null_mut(), 0);
        device::init()?;
        // SAFETY: the pointers are to locals, and the context stays valid.
        unsafe {
            cuda!(cuCtxGetCurrent(&mut context))?;
            if context.is_null() {
                let first = Retained::for_good(0)?;
                cuda!(cuCtxSetCurrent(first as _))?;
            }
            cuda!(cuCtxGetDevice(&mut device)).map(|()| device as DeviceId)
        }
    }

    pub fn device(&self) -> DeviceId {
        self.device
    }

    pub fn capabilities(&self) -> Result<&'static Capabilities> {
        Ok(&device::capabilities()?[self.device as usize])
    }

    /// Waits for all of this process's work on the device.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        unsafe { cuda!(cuCtxSynchronize()) }
    }

    /// Destroys the context, and all that was made in it. Pool and VMM memory stay allocated.
    pub fn destroy(self) -> Result<()> {
        let handle = device::handle(self.device)?;
        drop(self);
        // SAFETY: it takes no pointer. The driver refuses the old context's handles afterwards.
        unsafe { cuda!(cuDevicePrimaryCtxReset_v2(handle)) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it undoes `push`, on the same thread.
        unsafe { cuda!(cuCtxPopCurrent_v2(&mut null_mut())) }.ok();
    }
}
