//! Acme's device arrays.

use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::base::{Notes, Place, Provider, loaded};
use crate::heap::{Buffer, Findings, Getter, Inspector, Kind, Pattern};
use crate::survey::{BoxedInspector, Hazards, HeapHooks};
use crate::traits::Pool;

struct Acme;
register!(Acme as Provider::framework("Acme", "acme") => HeapHooks, Pool);

impl HeapHooks for Acme {
    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<BoxedInspector<'py>> {
        Ok(Box::new(Arrays(loaded(py, "acme")?.getattr("Array")?.cast_into()?)))
    }
}

impl Pool for Acme {
    fn trim(&self, py: Python<'_>, _: &Hazards, _: &mut Notes) -> PyResult<()> {
        loaded(py, "acme")?.call_method0("empty_cache").map(drop)
    }
}

struct Arrays<'py>(Bound<'py, PyType>);

impl<'py> Inspector<'py> for Arrays<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        vec![(Pattern::Subclass(self.0.clone()), Kind { module: "acme", name: "array" })]
    }

    fn inspect(&self, array: &Bound<'py, PyAny>, found: &mut Findings<'py>) -> PyResult<()> {
        let get = |name| Getter::new(&self.0, name)?.get(array);
        let place = Place::Gpu(get("gpu")?.extract()?);
        found.buffer(Buffer::new(place, get("address")?.extract()?, get("nbytes")?.extract()?));
        Ok(())
    }
}
