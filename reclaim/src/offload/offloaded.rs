//! The register of parked and spilled memory, so that `status()` needs no walk.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;
use slab::Slab;

use crate::base::{Offload, Place};
use crate::heap::{Residence, Resident};
use crate::report::Item;

enum Entry {
    InRam(Offload, u64),
    /// Its written pages are in RAM.
    OnFile(Range<usize>),
}

static REGISTER: Mutex<Slab<Entry>> = Mutex::new(Slab::new());

/// Memory that is counted as offloaded for as long as this lives.
pub struct OffloadedBytes(usize);

impl OffloadedBytes {
    pub fn in_ram(state: Offload, bytes: usize) -> Self {
        Self(REGISTER.lock().insert(Entry::InRam(state, bytes as u64)))
    }

    pub fn on_file(addresses: Range<usize>) -> Self {
        Self(REGISTER.lock().insert(Entry::OnFile(addresses)))
    }
}

impl Drop for OffloadedBytes {
    fn drop(&mut self) {
        REGISTER.lock().try_remove(self.0);
    }
}

pub fn totals() -> Vec<Item> {
    let (residence, mut totals) = (Residence::now(), BTreeMap::<_, u64>::new());
    for (_, entry) in REGISTER.lock().iter() {
        let (state, resident) = match entry {
            Entry::InRam(state, bytes) => (*state, Resident::in_ram(*bytes)),
            Entry::OnFile(addresses) => (Offload::Parked, residence.of(addresses.clone(), true)),
        };
        *totals.entry((state, Place::Host)).or_default() += resident.resident_bytes;
        *totals.entry((state, Place::Disk)).or_default() += resident.paged_out_bytes;
    }
    let totals = totals.into_iter().filter(|total| total.1 > 0);
    totals.map(|((state, place), bytes)| Item::new(state.name(), place, bytes)).collect()
}
