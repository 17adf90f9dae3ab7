//! A variant as torch's `CUDAPluggableAllocator`, with its hooks set and its statistics answered.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};
use vramreclaim_allocator::cache::{Gauge, Stats};

use super::library::Library;
use crate::error::ReclaimError;

#[derive(Clone, Copy)]
enum Query {
    Statistics,
    ResetPeaks,
    ResetTotals,
}

/// The functions of `torch._C` that raise under a pluggable allocator. Each takes a device index.
const REFUSED: [(&str, Query); 6] = [
    ("_cuda_memoryStats", Query::Statistics),
    ("_cuda_resetPeakMemoryStats", Query::ResetPeaks),
    ("_cuda_resetAccumulatedMemoryStats", Query::ResetTotals),
    ("_accelerator_getDeviceStats", Query::Statistics),
    ("_accelerator_resetPeakStats", Query::ResetPeaks),
    ("_accelerator_resetAccumulatedStats", Query::ResetTotals),
];

pub fn create<'py>(torch: &Bound<'py, PyModule>, path: &str) -> PyResult<Bound<'py, PyAny>> {
    let class = torch.getattr("cuda")?.getattr("memory")?.getattr("CUDAPluggableAllocator")?;
    let pluggable = class.call1((path, "custom_malloc", "custom_free"))?;
    let library = Library::at(path).ok_or_else(|| {
        ReclaimError::new_err(format!("{path} is damaged: reinstall vramreclaim"))
    })?;

    let allocator = pluggable.call_method0("allocator")?;
    // No hook says when a graph's memory is free again: the library learns that from the driver.
    for (setter, hook) in [
        ("set_reset_fn", library.hooks.trim),
        ("set_record_stream_fn", library.hooks.record_stream),
        ("set_begin_allocate_to_pool", library.hooks.begin_capture),
        ("set_end_allocate_to_pool_fn", library.hooks.end_capture),
    ] {
        allocator.call_method1(setter, (hook,))?;
    }

    let native = torch.getattr("_C")?;
    for (name, query) in REFUSED {
        if let Some(original) = native.getattr_opt(name)? {
            native.setattr(
                name,
                Answer {
                    query,
                    library,
                    allocator: allocator.clone().unbind(),
                    original: original.unbind(),
                },
            )?;
        }
    }
    Ok(pluggable)
}

/// Stands in for one of torch's functions. It answers only while its allocator is the current one.
#[pyclass(frozen, module = "reclaim")]
struct Answer {
    query: Query,
    library: Library,
    allocator: Py<PyAny>,
    original: Py<PyAny>,
}

#[pymethods]
impl Answer {
    #[pyo3(signature = (*arguments))]
    fn __call__(&self, arguments: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
        let py = arguments.py();
        if !py.import("torch._C")?.call_method0("_cuda_getAllocator")?.is(&self.allocator) {
            return self.original.call1(py, arguments);
        }
        let (device,) = arguments.extract()?;
        match self.query {
            Query::Statistics => {
                return Ok(in_torch_form(py, (self.library.statistics)(device).cache)?.into());
            }
            Query::ResetPeaks => (self.library.reset_peaks)(device),
            Query::ResetTotals => (self.library.reset_totals)(device),
        }
        Ok(py.None())
    }
}

/// What our cache does not count is zero, as under torch's own `cudaMallocAsync` backend.
fn in_torch_form(py: Python<'_>, stats: Stats) -> PyResult<Bound<'_, PyDict>> {
    let figures = |Gauge { current, peak, allocated, freed }| {
        [("current", current), ("peak", peak), ("allocated", allocated), ("freed", freed)]
            .into_py_dict(py)
    };
    let zero = Gauge::default();
    let form =
        [("num_alloc_retries", stats.retries), ("num_ooms", stats.exhaustions)].into_py_dict(py)?;
    for (name, gauge) in [
        ("allocation", stats.blocks),
        ("active", stats.blocks),
        ("segment", stats.segments),
        ("allocated_bytes", stats.allocated_bytes),
        ("active_bytes", stats.allocated_bytes),
        ("reserved_bytes", stats.reserved_bytes),
        ("requested_bytes", zero),
        ("inactive_split", zero),
        ("inactive_split_bytes", zero),
    ] {
        let pools = [
            ("all", figures(gauge)?),
            ("small_pool", figures(zero)?),
            ("large_pool", figures(zero)?),
        ];
        form.set_item(name, pools.into_py_dict(py)?)?;
    }
    for name in ["oversize_allocations", "oversize_segments"] {
        form.set_item(name, figures(zero)?)?;
    }
    Ok(form)
}
