//! pandas. Its memory is NumPy's and Arrow's; this only keeps its internals out of paths.

use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::base::{Provider, loaded};
use crate::heap::{Findings, Inspector, Kind, Link, Pattern, own_attribute};
use crate::survey::{BoxedInspector, HeapHooks};

const FRAME: Kind = Kind { module: "pandas", name: "frame" };
static VALUES: Link = Link::native("values").ending_path();

struct Pandas;
register!(Pandas as Provider::framework("pandas", "pandas") => HeapHooks);

impl HeapHooks for Pandas {
    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<BoxedInspector<'py>> {
        let class = loaded(py, "pandas.core.generic")?.getattr("NDFrame")?;
        Ok(Box::new(Frames(class.cast_into()?)))
    }
}

struct Frames<'py>(Bound<'py, PyType>);

impl<'py> Inspector<'py> for Frames<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        vec![(Pattern::Subclass(self.0.clone()), FRAME)]
    }

    fn inspect(&self, frame: &Bound<'py, PyAny>, found: &mut Findings<'py>) -> PyResult<()> {
        own_attribute(frame, "_mgr").into_iter().for_each(|manager| found.link(manager, &VALUES));
        Ok(())
    }
}
