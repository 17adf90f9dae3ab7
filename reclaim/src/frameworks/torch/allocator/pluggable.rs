//! A variant as torch's `CUDAPluggableAllocator`, with its hooks set and its statistics answered.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};
use vramreclaim_allocator::Variant;
use vramreclaim_allocator::cache::{Gauge, Stats};
use vramreclaim_allocator::torch::exception::{self, Class};
use vramreclaim_allocator::torch::exports::{self, Hooks};

use crate::base::ReclaimError;
use crate::frameworks::torch::compat;

#[derive(Clone, Copy)]
enum Query {
    Statistics,
    ResetPeaks,
    ResetTotals,
}

/// The functions of `torch._C` that raise under a pluggable allocator. Each takes a device index.
const REFUSED: [(&str, Query); 6] = [
    (compat::MEMORY_STATS, Query::Statistics),
    (compat::RESET_PEAKS, Query::ResetPeaks),
    (compat::RESET_TOTALS, Query::ResetTotals),
    (compat::ACCELERATOR_STATS, Query::Statistics),
    (compat::RESET_ACCELERATOR_PEAKS, Query::ResetPeaks),
    (compat::RESET_ACCELERATOR_TOTALS, Query::ResetTotals),
];

pub fn create(py: Python<'_>, variant: Variant) -> PyResult<Bound<'_, PyAny>> {
    let torch = super::import(py)?;
    // Torch never checks for null, so an allocation can fail safely only by throwing.
    if [exception::OUT_OF_MEMORY, exception::ERROR].map(Class::find).iter().any(Option::is_none) {
        return Err(ReclaimError::new_err(
            "this torch's C++ exceptions are not as expected, so running out of memory would crash \
             the kernel. Call use_allocator(name) instead",
        ));
    }
    let (name, hooks) = (variant.name(), exports::hooks(variant));
    let path = py.import("reclaim._core")?.getattr("__file__")?;
    let class = torch.getattr("cuda")?.getattr("memory")?.getattr("CUDAPluggableAllocator")?;
    let [malloc, free] =
        ["malloc", "free"].map(|function| format!("vramreclaim_{function}_{name}"));
    let pluggable = class.call1((path, malloc, free))?;

    let allocator = pluggable.call_method0("allocator")?;
    // No hook says when a graph's memory is free again: the cache learns that from the driver.
    for (setter, hook) in [
        ("set_reset_fn", hooks.trim as usize),
        ("set_record_stream_fn", hooks.record_stream as usize),
        ("set_begin_allocate_to_pool", hooks.begin_capture as usize),
        ("set_end_allocate_to_pool_fn", hooks.end_capture as usize),
    ] {
        allocator.call_method1(setter, (hook,))?;
    }

    let native = torch.getattr(compat::NATIVE)?;
    for (name, query) in REFUSED {
        if let Some(original) = native.getattr_opt(name)? {
            let (allocator, original) = (allocator.clone().unbind(), original.unbind());
            native.setattr(name, Answer { query, hooks, allocator, original })?;
        }
    }
    Ok(pluggable)
}

/// Stands in for one of torch's functions. It answers only while its allocator is the current one.
#[pyclass(frozen, module = "reclaim")]
struct Answer {
    query: Query,
    hooks: Hooks,
    allocator: Py<PyAny>,
    original: Py<PyAny>,
}

#[pymethods]
impl Answer {
    #[pyo3(signature = (*arguments))]
    fn __call__(&self, arguments: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
        let py = arguments.py();
        let current = py.import(compat::NATIVE_MODULE)?.call_method0(compat::CURRENT_ALLOCATOR)?;
        if !current.is(&self.allocator) {
            return self.original.call1(py, arguments);
        }
        let (device,) = arguments.extract()?;
        match self.query {
            Query::Statistics => {
                return Ok(in_torch_form(py, (self.hooks.statistics)(device).cache)?.into());
            }
            Query::ResetPeaks => (self.hooks.reset_peaks)(device),
            Query::ResetTotals => (self.hooks.reset_totals)(device),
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
