//! pandas. Its memory is NumPy's and Arrow's; this only keeps its internals out of paths.

use pyo3::prelude::*;
use pyo3::types::PyType;

use super::{BoxedInspector, Framework, Registration, loaded};
use crate::heap::reflect::own_attribute;
use crate::heap::{Findings, Inspector, Kind, Link, Pattern};

const FRAME: Kind = "pandas frame";
static VALUES: Link = Link { label: " -> values", native: true };

struct Pandas;
inventory::submit!(Registration(&Pandas));

impl Framework for Pandas {
    fn module(&self) -> &'static str {
        "pandas"
    }

    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<Option<BoxedInspector<'py>>> {
        let class = loaded(py, "pandas.core.generic")?.getattr("NDFrame")?;
        Ok(Some(Box::new(Frames(class.cast_into()?))))
    }
}

struct Frames<'py>(Bound<'py, PyType>);

impl<'py> Inspector<'py> for Frames<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        vec![(Pattern::Subclass(self.0.clone()), FRAME)]
    }

    fn inspect(
        &self,
        _: Kind,
        frame: &Bound<'py, PyAny>,
        found: &mut Findings<'py>,
    ) -> PyResult<()> {
        own_attribute(frame, "_mgr").into_iter().for_each(|manager| found.link(manager, &VALUES));
        Ok(())
    }
}
