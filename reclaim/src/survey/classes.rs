//! The classes that libraries define. What they hold is the library's, and not that of every
//! variable which is an instance, so a look at the variables alone can stop there.

use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::base::imported;
use crate::heap::{Findings, Inspector, Kind, Pattern, own_attribute, type_text};

pub struct LibraryClasses<'py>(pub Python<'py>);

impl<'py> Inspector<'py> for LibraryClasses<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        vec![(
            Pattern::Subclass(self.0.get_type::<PyType>()),
            Kind { module: "builtins", name: "class" },
        )]
    }

    fn inspect(&self, class: &Bound<'py, PyAny>, found: &mut Findings<'py>) -> PyResult<()> {
        let module = Some(type_text(class, "__module__")).filter(|module| module != "__main__");
        let module = module.and_then(|module| imported(self.0, &module));
        let defined =
            module.and_then(|module| own_attribute(&module, &type_text(class, "__name__")));
        if defined.is_some_and(|defined| defined.is(class)) {
            found.dead_end();
        }
        Ok(())
    }
}
