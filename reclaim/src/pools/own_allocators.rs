//! Our own pluggable allocators, whoever loaded them.

use pyo3::prelude::*;
use vramreclaim_allocator::torch::exports::Hooks;
use vramreclaim_platform::cuda::{Code, device};

use crate::base::allocator_libraries::pluggable_allocators;
use crate::base::{Notes, Provider};
use crate::survey::Hazards;
use crate::traits::{Gauge, Pool, Startup, Usage};

struct Variants;
register!(Variants as Provider::built_in("pluggable allocator") => Pool, Startup);

impl Pool for Variants {
    fn usage(&self, _py: Python<'_>) -> PyResult<Vec<Usage>> {
        let mut usages = Vec::new();
        for gpu in device::in_use() {
            for allocator in pluggable_allocators() {
                let counted = (allocator.statistics)(gpu);
                let on_gpu = counted.usage.vram_bytes + counted.usage.managed_bytes;
                let (live, on_host) =
                    (counted.cache.allocated_bytes.current, counted.usage.host_bytes);
                usages.extend(Usage::vram_first(live as u64, gpu, on_gpu as u64, on_host as u64));
            }
        }
        Ok(usages)
    }

    /// Finding the libraries is too slow for every cell, and torch's statistics cover them.
    fn gauges(&self, _py: Python<'_>) -> PyResult<Vec<Gauge>> {
        Ok(Vec::new())
    }

    /// Each trim also retries the segments of any owner that the driver would not take back.
    fn trim(&self, py: Python<'_>, _: &Hazards, notes: &mut Notes) -> PyResult<()> {
        if device::in_use().next().is_none() {
            return Ok(());
        }
        for allocator in pluggable_allocators() {
            let code = Code(py.detach(|| (allocator.trim)()));
            if code != Code::SUCCESS {
                notes.add(format!("the driver would not take back some memory: {code}"));
            }
        }
        Ok(())
    }
}

impl Startup for Variants {
    fn has_started_on(&self, _py: Python<'_>, gpu: u32) -> PyResult<bool> {
        let segments = |allocator: &Hooks| (allocator.statistics)(gpu).cache.segments;
        Ok(pluggable_allocators().iter().any(|allocator| segments(allocator) != Default::default()))
    }
}
