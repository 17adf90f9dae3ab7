//! Python's imported modules. Nothing is imported here.

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

pub fn imported<'py>(py: Python<'py>, name: &str) -> Option<Bound<'py, PyModule>> {
    all_modules(py).ok()?.get_item(name).ok()??.cast_into().ok()
}

pub fn all_modules(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    MODULES.import(py, "sys", "modules").cloned()
}

/// A module that importing its framework should have loaded.
pub fn loaded<'py>(py: Python<'py>, module: &str) -> PyResult<Bound<'py, PyModule>> {
    imported(py, module).ok_or_else(|| PyImportError::new_err(format!("{module} is not loaded")))
}

/// Whether `module` is `package` or inside it.
pub fn in_package(module: &str, package: &str) -> bool {
    module.strip_prefix(package).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
