//! Destroying a device's primary context, which every library in the process shares.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::driver::{Context, Result, call};

fn destroyed() -> MutexGuard<'static, BTreeSet<u32>> {
    static DEVICES: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());
    DEVICES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whatever was made in the context is invalid afterwards.
pub fn destroy_context(index: u32) -> Result<()> {
    let device = Context::enter(index)?.device;
    // SAFETY: it takes no pointer, and we hold nothing of the context's any more.
    unsafe { call!(cuDevicePrimaryCtxReset_v2(device)) }?;
    destroyed().insert(index);
    Ok(())
}

/// It stays true once there is a new context, in which the old handles mean nothing.
pub fn was_destroyed(index: u32) -> bool {
    destroyed().contains(&index)
}
