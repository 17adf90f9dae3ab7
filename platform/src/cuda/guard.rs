//! Gives a driver resource back when its owner is dropped, and keeps it for a retry if that fails.

use parking_lot::Mutex;

use super::loader::cuda;
use super::{Context, DeviceId, Result};

static REFUSED: Mutex<Vec<Guard>> = Mutex::new(Vec::new());

pub(crate) struct Guard {
    device: DeviceId,
    release: Option<Box<dyn FnMut() -> Result<()> + Send + Sync>>,
}

impl Guard {
    /// `release` runs in the same context, on any thread, until it has succeeded once.
    pub fn new(
        context: &Context,
        release: impl FnMut() -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { device: context.device(), release: Some(Box::new(release)) }
    }

    pub fn release(&mut self) -> Result<()> {
        if let Some(release) = &mut self.release {
            let _current = Context::enter_existing(self.device)?;
            release()?;
        }
        self.release = None;
        Ok(())
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.release().is_err() {
            REFUSED.lock().push(Self { device: self.device, release: self.release.take() });
        }
    }
}

/// Waits for the device, as `cudaFree` does, and drops `value`. If that fails, a retry drops it.
pub fn drop_when_idle(device: DeviceId, value: impl Send + Sync + 'static) -> Result<()> {
    let mut value = Some(value);
    // SAFETY: it takes no arguments.
    let release = move || unsafe { cuda!(cuCtxSynchronize()) }.map(|()| drop(value.take()));
    Guard { device, release: Some(Box::new(release)) }.release()
}

/// Tries again to give back all that the driver would not take when it was dropped.
pub fn retry_releases() -> Result<()> {
    let refused = std::mem::take(&mut *REFUSED.lock());
    let outcomes: Vec<_> = refused.into_iter().map(|mut guard| guard.release()).collect();
    outcomes.into_iter().collect()
}
