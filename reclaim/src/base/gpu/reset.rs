//! Destroying a device's primary context, which every library in the process shares.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use vramreclaim_platform::cuda::{Context, DeviceId, Result};

use super::nvml;

/// For each GPU whose context was destroyed, the bytes that outlived it, if NVML could tell.
static SURVIVING_BYTES: Mutex<BTreeMap<DeviceId, Option<u64>>> = Mutex::new(BTreeMap::new());

/// Whatever was made in the context is invalid afterwards. Pool and VMM memory stay allocated.
pub fn destroy_context(index: DeviceId) -> Result<()> {
    let uuid = super::uuid(index)?;
    let before = nvml::memory(&uuid, true).ok();
    Context::enter_existing(index)?.destroy()?;
    // NVML need not list a process that has no context, so the whole GPU is measured.
    let surviving = before.zip(nvml::memory(&uuid, false).ok()).and_then(|(before, after)| {
        Some(before.own_bytes?.saturating_sub(after.fall_since(&before)))
    });
    SURVIVING_BYTES.lock().insert(index, surviving);
    Ok(())
}

/// It stays true once there is a new context, in which the old handles mean nothing.
pub fn was_destroyed(index: DeviceId) -> bool {
    SURVIVING_BYTES.lock().contains_key(&index)
}

/// What this process holds on a GPU where it has no context. `None` if that is not known.
pub fn surviving_bytes(index: DeviceId) -> Option<u64> {
    SURVIVING_BYTES.lock().get(&index).copied().unwrap_or(Some(0))
}
