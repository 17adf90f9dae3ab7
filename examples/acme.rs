//! Acme's device arrays.

use pyo3::prelude::*;
use pyo3::types::PyType;

use super::{BoxedInspector, Framework, Hazards, Notes, Registration, loaded};
use crate::base::place::Place;
use crate::heap::reflect::Getter;
use crate::heap::{Buffer, Findings, Inspector, Kind, Pattern};

struct Acme;
inventory::submit!(Registration(&Acme));

impl Framework for Acme {
    fn module(&self) -> &'static str {
        "acme"
    }

    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<Option<BoxedInspector<'py>>> {
        Ok(Some(Box::new(Arrays(loaded(py, "acme")?.getattr("Array")?.cast_into()?))))
    }

    fn trim(&self, py: Python<'_>, _: &Hazards, _: &mut Notes) -> PyResult<()> {
        loaded(py, "acme")?.call_method0("empty_cache").map(drop)
    }
}

struct Arrays<'py>(Bound<'py, PyType>);

impl<'py> Inspector<'py> for Arrays<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        vec![(Pattern::Subclass(self.0.clone()), "acme array")]
    }

    fn inspect(
        &self,
        _: Kind,
        array: &Bound<'py, PyAny>,
        found: &mut Findings<'py>,
    ) -> PyResult<()> {
        let get = |name| Getter::new(&self.0, name)?.get(array);
        let place = Place::Gpu(get("gpu")?.extract()?);
        found.buffer(Buffer::new(place, get("address")?.extract()?, get("nbytes")?.extract()?));
        Ok(())
    }
}
