//! The frameworks' own counts of their memory.

use itertools::Itertools;
use pyo3::prelude::*;

use crate::base::notes::Notes;
use crate::base::place::Place;
use crate::frameworks::{Framework, ask};

/// A framework's own count of what it has taken in one place.
#[derive(Clone, Copy)]
pub struct Usage {
    pub place: Place,
    pub live_bytes: u64,
    pub cached_bytes: u64,
}

impl Usage {
    /// Shares out a cache that spans a GPU and the host. The totals are exact, and live bytes are
    /// taken to fill the VRAM first, as they arrive.
    pub fn vram_first(live: u64, gpu: u32, in_vram: u64, on_host: u64) -> Vec<Self> {
        let places = [
            (Place::Gpu(gpu), in_vram, live),
            (Place::Host, on_host, live.saturating_sub(in_vram)),
        ];
        let usage = |(place, all, live): (Place, u64, u64)| {
            (all > 0).then(|| Self {
                place,
                live_bytes: live.min(all),
                cached_bytes: all.saturating_sub(live),
            })
        };
        places.into_iter().filter_map(usage).collect()
    }
}

/// A framework's running counts in one place. Two readings bound the peak between them.
#[derive(Clone, Copy)]
pub struct Gauge {
    pub usage: Usage,
    /// The most that was live since the user last reset the count.
    pub peak_bytes: Option<u64>,
    /// The sum of all its allocations so far.
    pub ever_allocated_bytes: Option<u64>,
    /// The sum of all that it has taken from the driver so far.
    pub ever_reserved_bytes: Option<u64>,
}

impl From<Usage> for Gauge {
    fn from(usage: Usage) -> Self {
        Self { usage, peak_bytes: None, ever_allocated_bytes: None, ever_reserved_bytes: None }
    }
}

/// Live bytes that belong to the framework itself, and to no object.
pub struct Overhead {
    pub place: Place,
    pub name: &'static str,
    pub bytes: u64,
}

/// Every framework's count, with its name.
pub fn usages(py: Python<'_>, notes: &mut Notes) -> PyResult<Vec<(&'static str, Usage)>> {
    let named = |framework: &'static dyn Framework| {
        Ok(framework.usage(py)?.into_iter().map(|usage| (framework.name(), usage)).collect_vec())
    };
    Ok(ask(py, notes, "count its memory", named)?.concat())
}
