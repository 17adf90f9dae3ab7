//! Numba's CUDA target. Its context holds every allocation, and frees one when the last
//! `OwnedPointer` to it dies, so those pointers stand for the buffer.

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};
use vramreclaim_platform::cuda::Context;

use crate::base::{Notes, Place, Provider, imported, to_python};
use crate::heap::{Buffer, Findings, Inspector, Kind, Pattern, own_attribute};
use crate::survey::{BoxedInspector, Hazards, HeapHooks};
use crate::traits::{Pool, Startup, Usage};

/// Importing Numba for the CPU does not load it.
const DRIVER: &str = "numba.cuda.cudadrv.driver";

const OWNER: Kind = Kind { module: "numba", name: "device array" };
const MAPPED_OWNER: Kind = Kind { module: "numba", name: "mapped array" };
const ALLOCATION: Kind = Kind { module: "numba", name: "allocation" };
/// Another library's memory, or that of a memory manager such as RMM.
const POINTER: Kind = Kind { module: "numba", name: "device pointer" };

struct Numba;
register!(Numba as Provider::framework("Numba", "numba") => HeapHooks, Pool, Startup);

impl HeapHooks for Numba {
    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<BoxedInspector<'py>> {
        let Some(driver) = imported(py, DRIVER) else { return Ok(Box::new(Pointers(Vec::new()))) };
        let classes = [
            ("MappedOwnedPointer", MAPPED_OWNER),
            ("OwnedPointer", OWNER),
            ("AutoFreePointer", ALLOCATION),
            ("MemoryPointer", POINTER),
        ];
        let class = |(name, kind)| Ok((driver.getattr(name)?.cast_into()?, kind));
        Ok(Box::new(Pointers(classes.into_iter().map(class).collect::<PyResult<_>>()?)))
    }
}

impl Pool for Numba {
    fn usage(&self, py: Python<'_>) -> PyResult<Vec<Usage>> {
        let mut usages = Vec::new();
        for (gpu, context) in contexts(py)? {
            let manager = field(&context, "memory_manager")?;
            // A plug-in manager need not keep these lists.
            let Some(allocations) = own_attribute(&manager, "allocations") else { continue };
            let mut usage = Usage { place: Place::Gpu(gpu), live_bytes: 0, cached_bytes: 0 };
            for allocation in allocations.cast_into::<PyDict>()?.values() {
                if own_attribute(&allocation, "host_pointer").is_none() {
                    usage.live_bytes += field(&allocation, "size")?.extract::<u64>()?;
                }
            }
            for pending in field(&field(&manager, "deallocations")?, "_cons")?.try_iter()? {
                let pending = pending?;
                if !pending.get_item(0)?.getattr("__name__")?.eq("cuMemFreeHost")? {
                    usage.cached_bytes += pending.get_item(2)?.extract::<u64>()?;
                }
            }
            usages.push(usage);
        }
        Ok(usages)
    }

    /// Numba puts off its frees until they are many or large.
    fn trim(&self, py: Python<'_>, _: &Hazards, _: &mut Notes) -> PyResult<()> {
        for (gpu, context) in contexts(py)? {
            let _current = Context::enter_existing(gpu).map_err(to_python)?;
            let owners = [field(&context, "memory_manager")?, context];
            for pending in owners.iter().filter_map(|owner| own_attribute(owner, "deallocations")) {
                pending.call_method0("clear")?;
            }
        }
        Ok(())
    }
}

impl Startup for Numba {
    fn has_started_on(&self, py: Python<'_>, gpu: u32) -> PyResult<bool> {
        Ok(contexts(py)?.iter().any(|context| context.0 == gpu))
    }
}

/// Numba's objects forward unknown names, and its driver starts CUDA to answer one.
fn field<'py>(object: &Bound<'py, PyAny>, name: &'static str) -> PyResult<Bound<'py, PyAny>> {
    own_attribute(object, name).ok_or_else(|| PyAttributeError::new_err(name))
}

fn contexts(py: Python<'_>) -> PyResult<Vec<(u32, Bound<'_, PyAny>)>> {
    let Some(module) = imported(py, DRIVER) else { return Ok(Vec::new()) };
    let mut contexts = Vec::new();
    for device in field(&module.getattr("driver")?, "devices")?.cast_into::<PyDict>()?.values() {
        let context = field(&device, "primary_context")?;
        if !context.is_none() {
            contexts.push((ordinal(&device)?, context));
        }
    }
    Ok(contexts)
}

/// Some releases keep a `CUdevice` there.
fn ordinal(device: &Bound<'_, PyAny>) -> PyResult<u32> {
    device.getattr("id")?.call_method0("__int__")?.extract()
}

struct Pointers<'py>(Vec<(Bound<'py, PyType>, Kind)>);

impl<'py> Inspector<'py> for Pointers<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        self.0.iter().map(|(class, kind)| (Pattern::Subclass(class.clone()), *kind)).collect()
    }

    fn inspect(&self, pointer: &Bound<'py, PyAny>, found: &mut Findings<'py>) -> PyResult<()> {
        let memory = match found.kind {
            OWNER | MAPPED_OWNER => field(pointer, "_mem")?,
            POINTER => pointer.clone(),
            _ => return Ok(()),
        };
        let place = match found.kind {
            MAPPED_OWNER => Place::Host,
            _ => Place::Gpu(ordinal(&memory.getattr("context")?.getattr("device")?)?),
        };
        let address = memory.getattr("device_pointer_value")?.extract()?;
        let buffer = Buffer::new(place, address, memory.getattr("size")?.extract()?);
        found.buffer(Buffer { borrowed: !memory.getattr("is_managed")?.is_truthy()?, ..buffer });
        Ok(())
    }
}
