//! The driver's default pool. JAX and TensorFlow draw from it once `allow_growth()` has run, and so
//! does anything that calls `cudaMallocAsync`. They count what they use; this counts the rest.

use pyo3::prelude::*;
use vramreclaim_platform::cuda::{self, Context, device, pool};

use crate::base::{Notes, Place, Provider, registry, to_python};
use crate::survey::Hazards;
use crate::traits::{Gauge, Pool, Usage};

struct DriverPool;
register!(DriverPool as Provider::built_in("driver pool") => Pool);

impl Pool for DriverPool {
    fn usage(&self, py: Python<'_>) -> PyResult<Vec<Usage>> {
        if registry::active::<dyn Pool>(py).any(|it| it.counts_default_pool(py).unwrap_or(false)) {
            return Ok(Vec::new());
        }
        let usage = |gpu| {
            let cached_bytes = pool::unused_in_default(&Context::enter_existing(gpu)?)?;
            Ok(Usage { place: Place::Gpu(gpu), live_bytes: 0, cached_bytes })
        };
        device::in_use().map(usage).collect::<cuda::Result<_>>().map_err(to_python)
    }

    /// It counts only unused bytes, which a cell's history leaves out.
    fn gauges(&self, _py: Python<'_>) -> PyResult<Vec<Gauge>> {
        Ok(Vec::new())
    }

    fn trim(&self, py: Python<'_>, _: &Hazards, _: &mut Notes) -> PyResult<()> {
        let trim = |gpu| pool::trim_default(&Context::enter_existing(gpu)?);
        py.detach(|| device::in_use().try_for_each(trim)).map_err(to_python)
    }
}
