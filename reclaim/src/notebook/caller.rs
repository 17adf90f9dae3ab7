//! The code that called us, whose own variables come before the notebook's.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::Notebook;
use crate::heap::reflect::{in_package, locals, text};

/// A function, a `%run` script or a module: anything but a cell or one of our magics.
pub struct Caller<'py> {
    frame: Bound<'py, PyAny>,
    /// `None` if they are the notebook's.
    globals: Option<Bound<'py, PyDict>>,
}

impl<'py> Caller<'py> {
    pub fn current(notebook: &Notebook<'py>) -> Option<Self> {
        let frame = notebook.names.py().import("sys").ok()?.call_method0("_getframe").ok()?;
        let globals = frame.getattr("f_globals").ok()?.cast_into::<PyDict>().ok()?;
        let module = globals.get_item("__name__").ok()?.as_ref().and_then(text).unwrap_or_default();
        let globals = (!globals.is(&notebook.names)).then_some(globals);
        (!in_package(&module, "vramreclaim")).then_some(Self { frame, globals })
    }

    /// Those that have a value.
    pub fn locals(&self) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
        let mut found = locals(&self.frame)?;
        found.retain(|(_, value)| !value.is_instance_of::<Deleted>());
        Ok(found)
    }

    /// What the name means to the caller, if that is not the notebook's variable.
    pub fn own_variable(&self, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
        match (locals(&self.frame)?.into_iter().find(|(local, _)| local == name), &self.globals) {
            (Some((_, value)), _) => Ok(Some(value)),
            (None, Some(globals)) => globals.get_item(name),
            (None, None) => Ok(None),
        }
    }

    /// Python cannot unbind a running function's locals from outside, so they get a marker.
    pub fn delete_locals(&self, names: &[String]) -> PyResult<()> {
        if names.is_empty() {
            return Ok(());
        }
        let (py, mapping) = (self.frame.py(), self.frame.getattr("f_locals")?);
        names.iter().try_for_each(|name| mapping.set_item(name, Deleted))?;
        // Before Python 3.13 that changed only a snapshot.
        if mapping.is_exact_instance_of::<PyDict>() {
            let ctypes = py.import("ctypes")?;
            let frame = ctypes.call_method1("py_object", (&self.frame,))?;
            ctypes.getattr("pythonapi")?.call_method1("PyFrame_LocalsToFast", (frame, 0))?;
        }
        drop(mapping);
        // Reading the locals empties the snapshot, which would pin the others.
        locals(&self.frame).map(drop)
    }
}

#[pyclass(frozen, name = "DeletedByScope", module = "reclaim")]
struct Deleted;
