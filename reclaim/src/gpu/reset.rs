//! Destroying a device's primary context, which every library in the process shares.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::driver::{self, Context, Result, call};
use super::nvml;

/// For each GPU whose context was destroyed, the bytes that outlived it, if NVML could tell.
static SURVIVING_BYTES: Mutex<BTreeMap<u32, Option<u64>>> = Mutex::new(BTreeMap::new());

/// Whatever was made in the context is invalid afterwards. Pool and VMM memory stay allocated.
pub fn destroy_context(index: u32) -> Result<()> {
    let (device, uuid) = (Context::enter(index)?.device, driver::describe(index)?.uuid);
    let before = nvml::memory(&uuid, true).ok();
    // SAFETY: it takes no pointer, and we hold nothing of the context's any more.
    unsafe { call!(cuDevicePrimaryCtxReset_v2(device)) }?;
    // NVML need not list a process that has no context, so the whole GPU is measured.
    let surviving = before.zip(nvml::memory(&uuid, false).ok()).and_then(|(before, after)| {
        Some(before.own_bytes?.saturating_sub(after.fall_since(&before)))
    });
    SURVIVING_BYTES.lock().insert(index, surviving);
    Ok(())
}

/// It stays true once there is a new context, in which the old handles mean nothing.
pub fn was_destroyed(index: u32) -> bool {
    SURVIVING_BYTES.lock().contains_key(&index)
}

/// What this process holds on a GPU where it has no context. `None` if that is not known.
pub fn surviving_bytes(index: u32) -> Option<u64> {
    SURVIVING_BYTES.lock().get(&index).copied().unwrap_or(Some(0))
}
