//! Puts the selected variant under a CuPy memory pool, through CuPy's own allocator hook.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use vramreclaim_allocator::selection::{Choice, Source};
use vramreclaim_allocator::{Variant, contain_panics, ledger, selection};
use vramreclaim_platform::cuda::vmm::PAGE_BYTES;
use vramreclaim_platform::cuda::{Context, DeviceId, device};

use super::{CUPY, CuPy};
use crate::base::{Notes, imported, loaded, split_fatal};
use crate::survey::FindHazards;
use crate::traits::{AllocatorHook, Pool, note_capture};

const MEMORY: &str = "cupy.cuda.memory";

/// One pool serves every variant, and outlives the switch back for the arrays that are still in it.
static POOL: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// By address: its GPU and its size.
static SEGMENTS: Mutex<BTreeMap<usize, (DeviceId, usize)>> = Mutex::new(BTreeMap::new());

/// The pool that draws from the variants, once there is one.
pub fn pool(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    POOL.get(py).map(|pool| pool.bind(py).clone())
}

/// How much of what that pool holds for a GPU is host memory.
pub fn host_bytes(gpu: u32) -> u64 {
    let segments = SEGMENTS.lock();
    let here = segments.iter().filter(|(_, (device, _))| *device == gpu);
    here.map(|(&start, (_, bytes))| ledger::residency(start..start + bytes).host_bytes as u64).sum()
}

register!(CuPy as CUPY => AllocatorHook);

impl AllocatorHook for CuPy {
    fn check(&self, py: Python<'_>, _: Option<Choice>) -> PyResult<bool> {
        Ok(imported(py, MEMORY).is_some())
    }

    fn switch(
        &self,
        py: Python<'_>,
        choice: Option<Choice>,
        hazards: FindHazards<'_>,
        notes: &mut Notes,
    ) -> PyResult<()> {
        if let Err(error) = split_fatal(py, switch(py, choice.is_some(), hazards, notes))? {
            notes.add_failure(CUPY.name, "change its allocator", &error);
        }
        Ok(())
    }
}

/// Points CuPy at our pool, or back at its default one. An allocator of the user's stays.
fn switch(
    py: Python<'_>,
    to_ours: bool,
    hazards: FindHazards<'_>,
    notes: &mut Notes,
) -> PyResult<()> {
    let memory = loaded(py, MEMORY)?;
    let default = loaded(py, "cupy")?.call_method0("get_default_memory_pool")?.getattr("malloc")?;
    let ours = POOL.get_or_try_init(py, || {
        memory.call_method1("MemoryPool", (wrap_pyfunction!(draw, py)?,)).map(Bound::unbind)
    })?;
    let (ours, current) = (ours.bind(py).getattr("malloc")?, memory.call_method0("get_allocator")?);
    if !current.eq(&default)? && !current.eq(&ours)? {
        notes.add("CuPy keeps the allocator that you gave it");
        return Ok(());
    }
    // Otherwise the next arrays would come from cached blocks of the allocator before.
    CuPy.trim(py, &hazards()?, notes)?;
    memory.call_method1("set_allocator", (if to_ours { ours } else { default },)).map(drop)
}

/// What the pool calls when it has no free block. It frees its cache and asks again only if it is
/// refused with the runtime's own error.
#[pyfunction]
fn draw(py: Python<'_>, bytes: usize) -> PyResult<Bound<'_, PyAny>> {
    let memory = loaded(py, MEMORY)?;
    // The pool asks for each array by itself, and a segment is at least a page.
    let Some(mut choice) = selection::current().filter(|_| bytes >= PAGE_BYTES / 2) else {
        return memory.call_method1("MemoryPointer", (memory.call_method1("Memory", (bytes,))?, 0));
    };
    if choice.source == Source::Pages && !device::all_are_peers() {
        // CuPy's copies between such GPUs would mishandle pages, and cannot be redirected.
        choice.source = Source::Variant(Variant::Spill);
    }
    let allocate = || {
        let device = Context::current_device()?;
        Ok(Segment::new(selection::allocate(choice, device, bytes, true)?, bytes, device))
    };
    // CuPy's captures go through a runtime of its own, so they are known only here.
    let stream = loaded(py, "cupy.cuda")?.call_method0("get_current_stream")?;
    let is_capturing = stream.call_method0("is_capturing")?.is_truthy()?;
    let captured: Option<usize> =
        is_capturing.then(|| stream.getattr("ptr")?.extract()).transpose()?;
    captured.inspect(|&stream| note_capture(stream, true));
    let allocated = py.detach(|| contain_panics(allocate));
    captured.inspect(|&stream| note_capture(stream, false));
    match allocated {
        Ok(segment) => {
            let (address, gpu) = (segment.address, segment.gpu);
            let block = memory.call_method1("UnownedMemory", (address, bytes, segment, gpu))?;
            memory.call_method1("MemoryPointer", (block, 0))
        }
        Err(error) => {
            Err(PyErr::from_value(memory.call_method1("CUDARuntimeError", (error.cuda_code(),))?))
        }
    }
}

/// Owns one block of the pool.
#[pyclass(module = "reclaim", frozen)]
pub struct Segment {
    address: usize,
    gpu: u32,
}

impl Segment {
    fn new(address: usize, bytes: usize, gpu: u32) -> Self {
        SEGMENTS.lock().insert(address, (gpu, bytes));
        Self { address, gpu }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        SEGMENTS.lock().remove(&self.address);
        // One that the driver refuses is kept, and `free_all()` tries it again.
        contain_panics(|| ledger::free(self.address)).ok();
    }
}
