//! Our own allocator libraries, whoever loaded them.

use pyo3::prelude::*;
use vramreclaim_allocator::segments;

use super::{Caution, Framework, Gauge, Notes, Registration, Usage};
use crate::allocators::Library;
use crate::gpu::driver;

struct Variants;
inventory::submit!(Registration(&Variants));

impl Framework for Variants {
    fn module(&self) -> &'static str {
        "reclaim"
    }

    fn name(&self) -> &'static str {
        "pluggable allocator"
    }

    fn is_upstream(&self) -> bool {
        true
    }

    fn usage(&self, _py: Python<'_>) -> PyResult<Vec<Usage>> {
        let mut usages = Vec::new();
        for device in driver::in_use() {
            for library in Library::all_loaded() {
                let counted = (library.statistics)(device.index as i32);
                let on_gpu = counted.usage.vram_bytes + counted.usage.managed_bytes;
                let (live, on_host) =
                    (counted.cache.allocated_bytes.current, counted.usage.host_bytes);
                usages.extend(Usage::vram_first(
                    live as u64,
                    device.index,
                    on_gpu as u64,
                    on_host as u64,
                ));
            }
        }
        Ok(usages)
    }

    /// Finding the libraries is too slow for every cell, and torch's statistics cover them.
    fn gauges(&self, _py: Python<'_>) -> PyResult<Vec<Gauge>> {
        Ok(Vec::new())
    }

    fn has_started_on(&self, _py: Python<'_>, gpu: u32) -> PyResult<bool> {
        let segments = |library: &Library| (library.statistics)(gpu as i32).cache.segments;
        Ok(Library::all_loaded().iter().any(|library| segments(library) != Default::default()))
    }

    fn trim(&self, py: Python<'_>, _: &Caution, notes: &mut Notes) -> PyResult<()> {
        if driver::in_use().next().is_none() {
            return Ok(());
        }
        for library in Library::all_loaded() {
            match py.detach(|| (library.trim)()) {
                0 => {}
                code => notes.add(format!("the pluggable allocator's trim met CUDA error {code}")),
            }
        }
        if let Err(error) = py.detach(segments::retry_releases) {
            notes.add(format!("the driver would not take back some memory: {error}"));
        }
        Ok(())
    }
}
