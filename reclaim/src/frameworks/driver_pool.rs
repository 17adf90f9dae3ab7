//! The driver's default pool. JAX and TensorFlow draw from it once `allow_growth()` has run, and so
//! does anything that calls `cudaMallocAsync`. They count what they use; this counts the rest.

use pyo3::prelude::*;
use vramreclaim_platform::cuda::pool::DefaultPool;
use vramreclaim_platform::cuda::{self, Context, device};

use super::{Caution, Framework, Gauge, Notes, Registration, Usage};
use crate::allocators::{to_python, uses_default_pool};
use crate::place::Place;

struct DriverPool;
inventory::submit!(Registration(&DriverPool));

impl Framework for DriverPool {
    fn module(&self) -> &'static str {
        "reclaim"
    }

    fn name(&self) -> &'static str {
        "driver pool"
    }

    fn is_upstream(&self) -> bool {
        true
    }

    fn usage(&self, py: Python<'_>) -> PyResult<Vec<Usage>> {
        if uses_default_pool(py)? {
            return Ok(Vec::new());
        }
        let unused = each_pool(|pool| pool.unused_bytes()).map_err(to_python)?;
        let usage =
            |(gpu, cached_bytes)| Usage { place: Place::Gpu(gpu), live_bytes: 0, cached_bytes };
        Ok(unused.into_iter().map(usage).collect())
    }

    /// It counts only unused bytes, which a cell's history leaves out.
    fn gauges(&self, _py: Python<'_>) -> PyResult<Vec<Gauge>> {
        Ok(Vec::new())
    }

    fn trim(&self, py: Python<'_>, _: &Caution, _: &mut Notes) -> PyResult<()> {
        py.detach(|| each_pool(|pool| pool.trim())).map(drop).map_err(to_python)
    }
}

fn each_pool<T>(
    action: impl Fn(&DefaultPool<'_>) -> cuda::Result<T>,
) -> cuda::Result<Vec<(u32, T)>> {
    let mut results = Vec::new();
    for gpu in device::in_use() {
        if let Some(pool) = DefaultPool::of(&Context::enter_existing(gpu)?)? {
            results.push((gpu, action(&pool)?));
        }
    }
    Ok(results)
}
