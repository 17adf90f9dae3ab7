//! The mark on a storage that is away from its device. It lives and dies with the storage.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::heap::raw;

use crate::place::Place;
use crate::transfer::away::Away;

fn attribute(py: Python<'_>) -> &Bound<'_, PyString> {
    intern!(py, "_vramreclaim_home")
}

#[pyclass(frozen, module = "reclaim")]
pub struct Home {
    pub origin: Place,
    pub away: Away,
}

impl Home {
    pub fn of<'py>(storage: &Bound<'py, PyAny>) -> Option<Bound<'py, Self>> {
        raw::instance_dict(storage)?.get_item(attribute(storage.py())).ok()??.cast_into().ok()
    }

    pub fn mark(self, storage: &Bound<'_, PyAny>) -> PyResult<()> {
        raw::instance_dict(storage)
            .map_or(Ok(()), |attributes| attributes.set_item(attribute(storage.py()), self))
    }
}
