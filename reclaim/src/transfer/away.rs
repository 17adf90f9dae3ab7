//! The running count of parked and spilled bytes, so that `status()` needs no walk.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::place::Place;

pub const PARKED: &str = "parked";
pub const SPILLED: &str = "spilled";

type Ledger = BTreeMap<(&'static str, Place), u64>;

fn ledger() -> MutexGuard<'static, Ledger> {
    static LEDGER: Mutex<Ledger> = Mutex::new(BTreeMap::new());
    LEDGER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Some bytes that are away from home. They are counted for as long as this lives.
pub struct Away {
    pub state: &'static str,
    pub place: Place,
    bytes: u64,
}

impl Away {
    pub fn new(state: &'static str, place: Place, bytes: u64) -> Self {
        *ledger().entry((state, place)).or_default() += bytes;
        Self { state, place, bytes }
    }
}

impl Drop for Away {
    fn drop(&mut self) {
        ledger().entry((self.state, self.place)).and_modify(|bytes| *bytes -= self.bytes);
    }
}

pub fn totals() -> Vec<(&'static str, Place, u64)> {
    ledger()
        .iter()
        .filter(|entry| *entry.1 > 0)
        .map(|(&(state, place), &bytes)| (state, place, bytes))
        .collect()
}
