//! The variant that frameworks' caches draw from now. Called from any thread, without the GIL.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use vramreclaim_platform::cuda::DeviceId;

use crate::error::require_parent;
use crate::ledger::{self, Owner};
use crate::request::Request;
use crate::{Result, Variant};

#[derive(Clone, Copy, PartialEq)]
pub struct Choice {
    pub variant: Variant,
    pub vram_limit: Option<usize>,
}

/// A segment that was allocated before the switch, and counts towards the limit while it lives.
pub struct Earlier {
    pub device: DeviceId,
    pub bytes: usize,
}

struct Selection {
    choice: Option<Choice>,
    earlier: BTreeMap<usize, Earlier>,
}

fn selection() -> Result<MutexGuard<'static, Selection>> {
    static SELECTION: Mutex<Selection> =
        Mutex::new(Selection { choice: None, earlier: BTreeMap::new() });
    require_parent()?;
    Ok(SELECTION.lock()?)
}

/// `None` stands for each framework's own allocator.
pub fn current() -> Option<Choice> {
    selection().ok()?.choice
}

pub fn select(choice: Option<Choice>, earlier: BTreeMap<usize, Earlier>) -> Result<()> {
    *selection()? = Selection { choice, earlier };
    Ok(())
}

/// A segment for a framework's cache. One that `retries` frees what it can when it is refused, and
/// asks once more.
pub fn allocate(choice: Choice, device: DeviceId, bytes: usize, retries: bool) -> Result<usize> {
    thread_local! {
        static REFUSED: Cell<Option<(DeviceId, usize)>> = const { Cell::new(None) };
    }
    let vram_held_elsewhere = selection()?
        .earlier
        .values()
        .filter(|segment| segment.device == device)
        .map(|segment| segment.bytes)
        .sum();
    let is_last_try = REFUSED.take() == Some((device, bytes)) || !retries;
    let request =
        Request { device, bytes, is_last_try, vram_limit: choice.vram_limit, vram_held_elsewhere };
    ledger::allocate(choice.variant.stack(), Owner::Framework, request)
        .inspect_err(|_| REFUSED.set((!is_last_try).then_some((device, bytes))))
}

/// Frees a segment of any variant. Returns false if it is the framework's own to free.
pub fn free(address: usize) -> Result<bool> {
    selection()?.earlier.remove(&address);
    ledger::free(address)
}
