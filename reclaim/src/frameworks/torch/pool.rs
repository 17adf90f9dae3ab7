//! Torch's allocator statistics, and the caches that hold device memory.

use pyo3::intern;
use pyo3::prelude::*;

use super::allocator::{self, Backend};
use super::{PyTorch, TORCH, compat, segments, started_cuda};
use crate::base::{Amounts, Notes, Place, loaded, split_fatal};
use crate::heap::Node;
use crate::report::Item;
use crate::survey::{FindHazards, Hazards, Survey};
use crate::traits::{Gauge, Pool, Usage};

register!(PyTorch as TORCH => Pool);

impl Pool for PyTorch {
    fn usage(&self, py: Python<'_>) -> PyResult<Vec<Usage>> {
        // A pluggable allocator keeps its own count, and ours is read in `own_allocators`.
        if allocator::backend(py)? == Backend::Pluggable {
            return Ok(Vec::new());
        }
        let mut usages: Vec<Usage> =
            self.gauges(py)?.into_iter().map(|gauge| gauge.usage).collect();
        usages.retain(|usage| usage.live_bytes + usage.cached_bytes > 0);
        segments::move_host_share(py, &mut usages)?;
        Ok(usages)
    }

    fn gauges(&self, py: Python<'_>) -> PyResult<Vec<Gauge>> {
        if started_cuda(py)?.is_none() {
            return Ok(Vec::new());
        }
        // This runs after every cell, so it skips the public functions, which are covers over these.
        let (native, mut gauges) = (loaded(py, compat::NATIVE_MODULE)?, Vec::new());
        for device in 0..native.call_method0(intern!(py, compat::DEVICE_COUNT))?.extract()? {
            let stats = native.call_method1(intern!(py, compat::MEMORY_STATS), (device,))?;
            let read = |name: &str, count: &str| {
                let all = stats.get_item(name)?.get_item(intern!(py, "all"))?;
                all.get_item(count)?.extract::<u64>()
            };
            let (live_bytes, reserved_bytes) =
                (read("allocated_bytes", "current")?, read("reserved_bytes", "current")?);
            // Only torch's own cache keeps these sums. Other backends leave them at zero.
            let sum = |name| read(name, "allocated").ok().filter(|&bytes| bytes > 0);
            let peak_bytes = read("allocated_bytes", "peak").ok();
            if reserved_bytes > 0 || peak_bytes > Some(0) {
                let cached_bytes = reserved_bytes.saturating_sub(live_bytes);
                gauges.push(Gauge {
                    usage: Usage { place: Place::Gpu(device), live_bytes, cached_bytes },
                    peak_bytes,
                    ever_allocated_bytes: sum("allocated_bytes"),
                    ever_reserved_bytes: sum("reserved_bytes"),
                });
            }
        }
        Ok(gauges)
    }

    fn trim(&self, py: Python<'_>, hazards: &Hazards, notes: &mut Notes) -> PyResult<()> {
        let Some(cuda) = started_cuda(py)? else { return Ok(()) };
        let torch = py.import("torch")?;
        let native = torch.getattr(compat::NATIVE)?;
        let mut steps = Vec::new();
        if hazards.graph.is_some() {
            notes.add("cuBLAS workspaces and cuFFT plans were kept, because a live CUDA graph may point at them");
        } else if hazards.busy_thread {
            notes.add(
            "cuBLAS workspaces and cuFFT plans were kept, because another thread may be using them",
        );
        } else if !hazards.unsurveyed {
            steps.push((
                "cuBLAS workspaces",
                native.call_method0(compat::CLEAR_WORKSPACES).map(drop),
            ));
            steps.push(("cuFFT plans", clear_fft_plans(&torch, &cuda)));
        }
        // The public `ipc_collect` and `empty_cache` are thin covers over these.
        for (what, function) in [
            ("IPC cache", compat::COLLECT_IPC),
            ("cache", compat::EMPTY_CACHE),
            ("pinned memory", compat::EMPTY_PINNED_CACHE),
        ] {
            steps.push((what, native.call_method0(function).map(drop)));
        }
        for (what, outcome) in steps {
            if let Err(error) = split_fatal(py, outcome)? {
                notes.add(format!("torch could not clear its {what}: {error}"));
            }
        }
        Ok(())
    }

    fn counts_default_pool(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(allocator::backend(py)? == Backend::Async)
    }

    fn drop_caches(&self, py: Python<'_>, _: FindHazards<'_>) -> PyResult<()> {
        super::paging::plugs::remove(py)?;
        loaded(py, "torch")?.call_method0("clear_autocast_cache").map(drop)
    }

    fn overhead(&self, survey: &Survey<'_>) -> PyResult<Vec<Item>> {
        segments::overhead(survey)
    }

    fn forecast(
        &self,
        survey: &Survey<'_>,
        is_freed: &dyn Fn(Node) -> bool,
    ) -> PyResult<Option<Amounts>> {
        segments::forecast(survey, is_freed).map(Some)
    }
}

fn clear_fft_plans(torch: &Bound<'_, PyModule>, cuda: &Bound<'_, PyAny>) -> PyResult<()> {
    for device in 0..cuda.call_method0("device_count")?.extract::<u32>()? {
        if torch.call_method1(compat::FFT_PLAN_COUNT, (device,))?.is_truthy()? {
            torch.call_method1(compat::CLEAR_FFT_PLANS, (device,))?;
        }
    }
    Ok(())
}
