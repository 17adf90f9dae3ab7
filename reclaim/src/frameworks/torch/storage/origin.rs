//! The mark on an offloaded storage, which says where it came from. It lives and dies with it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::base::{Offload, Place};
use crate::heap::cpython;
use crate::offload::OffloadedBytes;

static MARKS: AtomicUsize = AtomicUsize::new(0);

fn attribute(py: Python<'_>) -> &Bound<'_, PyString> {
    intern!(py, "_vramreclaim_origin")
}

#[pyclass(frozen, module = "reclaim")]
pub struct OriginMark {
    pub origin: Place,
    pub was_pinned: bool,
    pub state: Offload,
    /// Of the memory that the move gave it.
    pub address: usize,
    /// For memory from torch's allocator. An extent counts itself.
    pub _counted: Option<OffloadedBytes>,
}

impl OriginMark {
    pub fn of<'py>(storage: &Bound<'py, PyAny>) -> Option<Bound<'py, Self>> {
        // Looking gives a storage a `__dict__`, so it is done only if there are marks.
        if MARKS.load(Relaxed) == 0 {
            return None;
        }
        cpython::instance_dict(storage)?.get_item(attribute(storage.py())).ok()??.cast_into().ok()
    }

    pub fn put_on(self, storage: &Bound<'_, PyAny>) -> PyResult<()> {
        MARKS.fetch_add(1, Relaxed);
        let attributes = cpython::instance_dict(storage);
        attributes.map_or(Ok(()), |attributes| attributes.set_item(attribute(storage.py()), self))
    }

    /// A storage that has been resized or shared since has new memory, on the device that it names.
    pub fn state_at(&self, device: Place, address: usize) -> Option<Offload> {
        if address == self.address {
            Some(self.state)
        } else {
            (device != self.origin).then_some(Offload::Parked)
        }
    }
}

impl Drop for OriginMark {
    fn drop(&mut self) {
        MARKS.fetch_sub(1, Relaxed);
    }
}
