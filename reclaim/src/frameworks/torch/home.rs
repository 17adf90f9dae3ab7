//! The mark on a storage that is away from its device. It lives and dies with the storage.

use pyo3::prelude::*;

use crate::heap::raw;
use crate::heap::reflect::own_attribute;
use crate::place::Place;
use crate::transfer::away::Away;

const ATTRIBUTE: &str = "_vramreclaim_home";

#[pyclass(frozen, module = "reclaim")]
pub struct Home {
    pub origin: Place,
    pub away: Away,
}

impl Home {
    pub fn of<'py>(storage: &Bound<'py, PyAny>) -> Option<Bound<'py, Self>> {
        own_attribute(storage, ATTRIBUTE)?.cast_into().ok()
    }

    pub fn mark(self, storage: &Bound<'_, PyAny>) -> PyResult<()> {
        raw::instance_dict(storage)
            .map_or(Ok(()), |attributes| attributes.set_item(ATTRIBUTE, self))
    }
}
