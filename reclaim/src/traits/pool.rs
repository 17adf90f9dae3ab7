//! Allocators: their own counts of their memory, and their caches.

use itertools::Itertools;
use pyo3::prelude::*;

use super::non_returning;
use crate::base::{Amounts, Notes, Place, Registered, ask};
use crate::heap::Node;
use crate::report::Item;
use crate::survey::{FindHazards, Hazards, Survey};

inventory::collect!(Registered<dyn Pool>);

pub trait Pool: Sync {
    fn usage(&self, _py: Python<'_>) -> PyResult<Vec<Usage>> {
        Ok(Vec::new())
    }

    /// Read after every cell, so it must take microseconds.
    fn gauges(&self, py: Python<'_>) -> PyResult<Vec<Gauge>> {
        Ok(self.usage(py)?.into_iter().map(Gauge::from).collect())
    }

    /// Whether `usage` includes what is unused in the driver's default pool.
    fn counts_default_pool(&self, _py: Python<'_>) -> PyResult<bool> {
        Ok(false)
    }

    /// Empties native caches that hold objects and cost nothing to refill. Runs before the walk.
    fn drop_caches(&self, _py: Python<'_>, _hazards: FindHazards<'_>) -> PyResult<()> {
        Ok(())
    }

    /// Gives cached memory back. Keep what running work may still point at, and say so in `notes`.
    fn trim(&self, _py: Python<'_>, _hazards: &Hazards, _notes: &mut Notes) -> PyResult<()> {
        Ok(())
    }

    /// Live bytes that belong to the framework itself, and to no object.
    fn overhead(&self, _survey: &Survey<'_>) -> PyResult<Vec<Item>> {
        Ok(Vec::new())
    }

    /// What would go back to the system if some buffers died and `trim` ran, where that is less
    /// than those buffers and its whole cache.
    fn forecast(
        &self,
        _survey: &Survey<'_>,
        _is_freed: &dyn Fn(Node) -> bool,
    ) -> PyResult<Option<Amounts>> {
        Ok(None)
    }
}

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

/// Every framework's count, with its name.
pub fn usages(py: Python<'_>, notes: &mut Notes) -> PyResult<Vec<(&'static str, Usage)>> {
    let usages = ask::<dyn Pool, _>(py, notes, "count its memory", |pool| {
        Ok(pool.usage(py)?.into_iter().map(|usage| (pool.provider.name, usage)).collect_vec())
    })?;
    Ok(usages.concat())
}

/// What would go back to the system if some buffers died and every pool was trimmed.
pub fn forecast(
    survey: &Survey<'_>,
    is_freed: &dyn Fn(Node) -> bool,
    notes: &mut Notes,
) -> PyResult<Amounts> {
    let (heap, py) = (&survey.heap, survey.heap.py());
    let dying = heap.buffers().filter(|&(node, _)| is_freed(node)).flat_map(|(node, buffer)| {
        buffer.amounts().map(move |part| (heap.kind(node).map(|kind| kind.module), part))
    });
    let mut by_module = dying.into_grouping_map().collect::<Amounts>();
    let keeping = non_returning(py, notes)?;
    ask::<dyn Pool, _>(py, notes, "make a forecast", |pool| {
        let amounts = by_module.entry(pool.provider.module).or_default();
        amounts.extend(pool.usage(py)?.iter().map(|usage| (usage.place, usage.cached_bytes)));
        if let Some(exact) = pool.forecast(survey, is_freed)? {
            *amounts = exact;
        } else if keeping.contains(&pool.provider.name) {
            *amounts = amounts.iter().filter(|(place, _)| !place.is_gpu()).collect();
        }
        Ok(())
    })?;
    Ok(by_module.values().flat_map(Amounts::iter).collect())
}
