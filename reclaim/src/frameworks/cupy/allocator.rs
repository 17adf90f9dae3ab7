//! Puts the selected variant under a CuPy memory pool, through CuPy's own allocator hook.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use vramreclaim_allocator::selection::Choice;
use vramreclaim_allocator::{contain_panics, ledger, selection};
use vramreclaim_platform::cuda::vmm::PAGE_BYTES;
use vramreclaim_platform::cuda::{Context, DeviceId};

use super::{CUPY, CuPy};
use crate::base::{Notes, imported, loaded, split_fatal};
use crate::survey::FindHazards;
use crate::traits::{AllocatorHook, Pool};

const MEMORY: &str = "cupy.cuda.memory";

/// One pool serves every variant, and outlives the switch back for the arrays that are still in it.
static POOL: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

static HOST_BYTES: Mutex<BTreeMap<DeviceId, u64>> = Mutex::new(BTreeMap::new());

/// The pool that draws from the variants, once there is one.
pub fn pool(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    POOL.get(py).map(|pool| pool.bind(py).clone())
}

/// How much of what that pool holds for a GPU is host memory.
pub fn host_bytes(gpu: u32) -> u64 {
    HOST_BYTES.lock().get(&gpu).copied().unwrap_or(0)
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
    let Some(choice) = selection::current().filter(|_| bytes >= PAGE_BYTES / 2) else {
        return memory.call_method1("MemoryPointer", (memory.call_method1("Memory", (bytes,))?, 0));
    };
    let allocate = || {
        let device = Context::current_device()?;
        Ok(Segment::new(selection::allocate(choice, device, bytes, true)?, bytes, device))
    };
    match py.detach(|| contain_panics(allocate)) {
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
    host_bytes: u64,
}

impl Segment {
    fn new(address: usize, bytes: usize, gpu: u32) -> Self {
        let host_bytes = ledger::residency(address..address + bytes).host_bytes as u64;
        *HOST_BYTES.lock().entry(gpu).or_default() += host_bytes;
        Self { address, gpu, host_bytes }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        *HOST_BYTES.lock().entry(self.gpu).or_default() -= self.host_bytes;
        // One that the driver refuses is kept, and `free_all()` tries it again.
        contain_panics(|| ledger::free(self.address)).ok();
    }
}
