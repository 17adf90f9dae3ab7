//! CuPy. The collector sees the way from an array to its `BaseMemory`, which is the buffer.

mod allocator;

use std::cell::LazyCell;
use std::collections::BTreeMap;

use itertools::Itertools;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyType};
use vramreclaim_platform::cuda::Context;

use crate::base::{Notes, Place, Provider, imported, loaded, to_python};
use crate::heap::{Buffer, Findings, Getter, Inspector, Kind, Pattern, cpython};
use crate::survey::{BoxedInspector, FindHazards, GraphCapture, Hazards, HeapHooks, Survey};
use crate::traits::{Pool, Startup, Usage};

const CUPY: Provider = Provider::framework("CuPy", "cupy");
const ARRAY: Kind = Kind { module: "cupy", name: "ndarray" };
const MEMORY: Kind = Kind { module: "cupy", name: "array" };
const BORROWED: Kind = Kind { module: "cupy", name: "view" };
const IMPORTED: Kind = Kind { module: "cupy", name: "DLPack import" };
const GRAPH: Kind = Kind { module: "cupy", name: "CUDA graph" };

struct CuPy;
register!(CuPy as CUPY => HeapHooks, Pool, GraphCapture, Startup);

impl HeapHooks for CuPy {
    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<BoxedInspector<'py>> {
        let class = |module, name| Ok::<_, PyErr>(loaded(py, module)?.getattr(name)?.cast_into()?);
        let memory: Bound<'py, PyType> = class("cupy.cuda.memory", "BaseMemory")?;
        let unowned: Bound<'py, PyType> = class("cupy.cuda.memory", "UnownedMemory")?;
        let array: Bound<'py, PyType> = class("cupy._core.core", "_ndarray_base")?;
        let dlpack: Bound<'py, PyType> = class("cupy._core.dlpack", "DLPackMemory")?;
        Ok(Box::new(Memories {
            owner: Getter::new(&unowned, "_owner")?,
            address: Getter::new(&memory, "ptr")?,
            size: Getter::new(&memory, "size")?,
            device: Getter::new(&memory, "device_id")?,
            data: Getter::new(&array, "data")?,
            classes: vec![
                (unowned, BORROWED),
                (dlpack.clone(), IMPORTED),
                (memory, MEMORY),
                (array.clone(), ARRAY),
                (class("cupy.cuda.graph", "Graph")?, GRAPH),
            ],
            array,
            dlpack,
        }))
    }
}

impl Pool for CuPy {
    fn usage(&self, py: Python<'_>) -> PyResult<Vec<Usage>> {
        let mut totals: BTreeMap<u32, (u64, u64)> = BTreeMap::new();
        for (gpu, pool) in device_pools(py)? {
            let (live, all) = totals.entry(gpu).or_default();
            *live += pool.call_method0("used_bytes")?.extract::<u64>()?;
            *all += pool.call_method0("total_bytes")?.extract::<u64>()?;
        }
        let by_place = |(gpu, (live, all)): (u32, (u64, u64))| {
            let on_host = allocator::host_bytes(gpu);
            Usage::vram_first(live, gpu, all.saturating_sub(on_host), on_host)
        };
        Ok(totals.into_iter().flat_map(by_place).collect())
    }

    fn trim(&self, py: Python<'_>, hazards: &Hazards, notes: &mut Notes) -> PyResult<()> {
        // A graph's temporaries go back to the pool, and each launch still writes to them.
        if hazards.graph.is_some() || hazards.unsurveyed {
            if hazards.graph.is_some() && !self.usage(py)?.is_empty() {
                notes.add("CuPy's cache was kept, because a live CUDA graph may point into it");
            }
            return Ok(());
        }
        in_each_used_pool(py, |pool| pool.call_method0("free_all_blocks").map(drop))?;
        let pinned = loaded(py, "cupy")?.call_method0("get_default_pinned_memory_pool")?;
        pinned.call_method0("free_all_blocks").map(drop)
    }

    /// FFT plans hold their work areas, which are as large as the arrays that they transformed.
    fn drop_caches(&self, py: Python<'_>, hazards: FindHazards<'_>) -> PyResult<()> {
        let Some(plans) = imported(py, "cupy.fft._cache") else { return Ok(()) };
        let has_graph = LazyCell::new(|| hazards().map(|found| found.graph.is_some()));
        in_each_used_pool(py, |_| {
            let cache = plans.call_method0("get_plan_cache")?;
            let has_plans = cache.call_method0("get_curr_size")?.is_truthy()?;
            if has_plans && !*has_graph.as_ref().map_err(|error| error.clone_ref(py))? {
                cache.call_method0("clear")?;
            }
            Ok(())
        })
    }
}

impl GraphCapture for CuPy {
    fn has_captured_graph(&self, survey: &Survey<'_>) -> bool {
        survey.heap.all(GRAPH).next().is_some()
    }

    fn may_have_captured(&self, py: Python<'_>) -> bool {
        self.has_started_on(py, 0).unwrap_or(true)
    }
}

impl Startup for CuPy {
    /// Loaded kernels outlive the arrays, and CuPy does not say where they are. With an allocator
    /// that is not a pool, nothing even says whether it has run.
    fn has_started_on(&self, py: Python<'_>, _gpu: u32) -> PyResult<bool> {
        Ok(!device_pools(py)?.is_empty() || current_pool(py)?.is_none())
    }
}

fn in_each_used_pool<'py>(
    py: Python<'py>,
    action: impl Fn(&Bound<'py, PyAny>) -> PyResult<()>,
) -> PyResult<()> {
    for (gpu, pool) in device_pools(py)? {
        if pool.call_method0("total_bytes")?.is_truthy()? {
            // CuPy follows the current context, and its own way to switch could create one.
            let _current = Context::enter_existing(gpu).map_err(to_python)?;
            action(&pool)?;
        }
    }
    Ok(())
}

/// The `MemoryPool` that new arrays come from, if it is one.
fn current_pool(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    let memory = loaded(py, "cupy.cuda.memory")?;
    let allocator = memory.call_method0("get_allocator")?;
    let pool_class = memory.getattr("MemoryPool")?.cast_into()?;
    Ok(referents(&allocator)?.into_iter().find(|owner| cpython::is_a(owner, &pool_class)))
}

/// The pools' parts for each device. `MemoryPool`'s own methods would start CUDA to make them.
fn device_pools(py: Python<'_>) -> PyResult<Vec<(u32, Bound<'_, PyAny>)>> {
    let default = loaded(py, "cupy")?.call_method0("get_default_memory_pool")?;
    let pools = [Some(default), current_pool(py)?, allocator::pool(py)].into_iter().flatten();
    let part_class =
        loaded(py, "cupy.cuda.memory")?.getattr("SingleDeviceMemoryPool")?.cast_into()?;
    let mut parts = Vec::new();
    for pool in pools.unique_by(Bound::as_ptr) {
        for field in referents(&pool)? {
            // A tuple since CuPy 14, and a dict before.
            if let Ok(by_position) = field.cast::<PyTuple>() {
                parts.extend((0..).zip(by_position));
            } else if let Ok(by_device) = field.cast::<PyDict>() {
                parts.extend(
                    by_device.iter().filter_map(|(gpu, it)| Some((gpu.extract().ok()?, it))),
                );
            }
        }
    }
    parts.retain(|(_, part)| cpython::is_a(part, &part_class));
    Ok(parts)
}

fn referents<'py>(object: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    object.py().import("gc")?.call_method1("get_referents", (object,))?.extract()
}

struct Memories<'py> {
    classes: Vec<(Bound<'py, PyType>, Kind)>,
    address: Getter<'py>,
    size: Getter<'py>,
    device: Getter<'py>,
    owner: Getter<'py>,
    array: Bound<'py, PyType>,
    data: Getter<'py>,
    dlpack: Bound<'py, PyType>,
}

impl<'py> Inspector<'py> for Memories<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        self.classes.iter().map(|(class, kind)| (Pattern::Subclass(class.clone()), *kind)).collect()
    }

    fn inspect(&self, object: &Bound<'py, PyAny>, found: &mut Findings<'py>) -> PyResult<()> {
        let buffer = match found.kind {
            ARRAY => self.import(object)?,
            MEMORY => self.memory(object)?,
            // A block of our own pool is shared out among arrays, and each counts its part.
            BORROWED if !self.owner.get(object)?.is_instance_of::<allocator::Segment>() => {
                self.memory(object)?
            }
            _ => None,
        };
        if let Some(buffer) = buffer {
            found.buffer(Buffer { borrowed: found.kind != MEMORY, ..buffer });
        }
        Ok(())
    }
}

impl<'py> Memories<'py> {
    fn memory(&self, memory: &Bound<'py, PyAny>) -> PyResult<Option<Buffer>> {
        let (address, bytes) =
            (self.address.get(memory)?.extract()?, self.size.get(memory)?.extract()?);
        // `PooledMemory.free()` clears the address and leaves the size.
        Ok((address != 0).then_some(Buffer::new(self.place(memory)?, address, bytes)))
    }

    /// The size of a DLPack import overflows from 256 MiB, so its array is measured instead.
    fn import(&self, array: &Bound<'py, PyAny>) -> PyResult<Option<Buffer>> {
        let pointer = self.data.get(array)?;
        let memory = pointer.getattr(intern!(array.py(), "mem"))?;
        let get = |name| Getter::new(&self.array, name)?.get(array);
        if !cpython::is_a(&memory, &self.dlpack) || !get("size")?.is_truthy()? {
            return Ok(None);
        }
        let (shape, strides): (Vec<_>, Vec<_>) =
            (get("shape")?.extract()?, get("strides")?.extract()?);
        let first = pointer.getattr("ptr")?.extract()?;
        let (address, bytes) = Buffer::extent(first, &shape, &strides, get("itemsize")?.extract()?);
        Ok(Some(Buffer::new(self.place(&memory)?, address, bytes)))
    }

    fn place(&self, memory: &Bound<'py, PyAny>) -> PyResult<Place> {
        self.device.get(memory)?.extract().map(Place::Gpu)
    }
}
