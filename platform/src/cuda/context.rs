//! A device's primary context, which every library in the process shares.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ptr::null_mut;

use cudarc::driver::sys::{CUcontext, CUdevice, CUstreamCaptureMode};
use parking_lot::Mutex;
use scopeguard::ScopeGuard;

use super::device::{self, Capabilities};
use super::loader::cuda;
use super::{DeviceId, Error, Result};

type Undo<T> = ScopeGuard<T, fn(T)>;

/// Proof that a device's context is current on this thread. Dropping it restores the one before.
pub struct Context {
    device: DeviceId,
    _pop: Undo<CUcontext>,
    _restore_capture_mode: Undo<CUstreamCaptureMode>,
    _release: Option<Undo<CUdevice>>,
}

impl Context {
    /// Fails if the device has no context. It does not keep the context alive afterwards.
    pub fn enter_existing(device: DeviceId) -> Result<Self> {
        if !device::has_context(device)? {
            return Err(Error::NotStarted);
        }
        let handle = device::handle(device)?;
        // SAFETY: it gives up the reference taken here.
        let release: fn(_) = |handle| drop(unsafe { cuda!(cuDevicePrimaryCtxRelease_v2(handle)) });
        Self::push(device, retain(handle)?, Some(scopeguard::guard(handle, release)))
    }

    /// The context then lives as long as the process.
    pub fn enter_or_create(device: DeviceId) -> Result<Self> {
        Self::push(device, retain_for_good(device)?, None)
    }

    fn push(
        device: DeviceId,
        context: CUcontext,
        _release: Option<Undo<CUdevice>>,
    ) -> Result<Self> {
        // The relaxed mode lets this thread allocate while a graph is being captured.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointers are to locals, and the context is retained until it is popped.
        unsafe {
            let restore: fn(_) =
                |mut mode| drop(cuda!(cuThreadExchangeStreamCaptureMode(&mut mode)));
            let pop: fn(_) = |mut popped| drop(cuda!(cuCtxPopCurrent_v2(&mut popped)));
            cuda!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
            let _restore_capture_mode = scopeguard::guard(mode, restore);
            cuda!(cuCtxPushCurrent_v2(context))?;
            Ok(Self {
                device,
                _pop: scopeguard::guard(context, pop),
                _restore_capture_mode,
                _release,
            })
        }
    }

    /// The thread's device. As with the CUDA runtime, a thread that has none is given device 0.
    pub fn current_device() -> Result<DeviceId> {
        let (mut context, mut device) = (null_mut(), 0);
        device::init()?;
        // SAFETY: the pointers are to locals, and the context stays valid.
        unsafe {
            cuda!(cuCtxGetCurrent(&mut context))?;
            if context.is_null() {
                let first = retain_for_good(0)?;
                cuda!(cuCtxSetCurrent(first))?;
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

/// Takes a reference, and creates the context if need be. It is destroyed with its last reference.
fn retain(device: CUdevice) -> Result<CUcontext> {
    let mut context = null_mut();
    // SAFETY: the only pointer is to a local.
    unsafe { cuda!(cuDevicePrimaryCtxRetain(&mut context, device)) }.map(|()| context)
}

fn retain_for_good(device: DeviceId) -> Result<CUcontext> {
    static KEPT: Mutex<BTreeMap<DeviceId, usize>> = Mutex::new(BTreeMap::new());
    match KEPT.lock().entry(device) {
        Entry::Occupied(kept) => Ok(*kept.get() as CUcontext),
        Entry::Vacant(slot) => {
            device::init()?;
            Ok(*slot.insert(retain(device::handle(device)?)? as usize) as CUcontext)
        }
    }
}
