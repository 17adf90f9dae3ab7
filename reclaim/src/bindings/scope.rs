//! The context manager `scope`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::actions::scope::Entry;
use crate::base::catch_panics;
use crate::heap::text;
use crate::notebook::split_names;
use crate::report::Report;

/// Deletes the variables made inside it that hold memory, and frees what nothing else reaches.
#[pyclass(name = "scope", module = "reclaim")]
#[derive(Default)]
pub struct Scope {
    keep: Vec<String>,
    /// A cell magic's code, which stands for the body of the `with` statement.
    cell: Vec<Py<PyAny>>,
    /// More than one if the same object is entered again inside itself.
    entries: Vec<Entry>,
    /// What leaving the scope freed.
    #[pyo3(get)]
    report: Option<Report>,
}

/// A scope for `%%vram scope`, whose body is the compiled `parts` of a cell.
#[pyfunction]
pub fn cell_scope(keep: Option<Bound<'_, PyAny>>, parts: Vec<Py<PyAny>>) -> PyResult<Scope> {
    Ok(Scope { cell: parts, ..Scope::new(keep)? })
}

#[pymethods]
impl Scope {
    #[new]
    #[pyo3(signature = (keep=None))]
    fn new(keep: Option<Bound<'_, PyAny>>) -> PyResult<Self> {
        let each =
            |keep: Bound<'_, PyAny>| keep.try_iter().ok()?.map(|name| text(&name.ok()?)).collect();
        let typed: Vec<String> = keep
            .map_or(Some(Vec::new()), |keep| {
                text(&keep).map(|names| vec![names]).or_else(|| each(keep))
            })
            .ok_or_else(|| {
                PyTypeError::new_err("keep takes names, as in scope(keep=[\"score\"])")
            })?;
        let keep = typed.iter().flat_map(|names| split_names(names)).map(str::to_owned).collect();
        Ok(Self { keep, ..Self::default() })
    }

    fn __enter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        catch_panics(|| {
            let py = this.py();
            let cell: Vec<_> =
                this.try_borrow()?.cell.iter().map(|part| part.bind(py).clone()).collect();
            let entry = Entry::new(py, &cell)?;
            this.try_borrow_mut()?.entries.push(entry);
            Ok(())
        })?;
        Ok(this)
    }

    fn __exit__(
        this: &Bound<'_, Self>,
        error_type: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        catch_panics(|| {
            let Some(entry) = this.try_borrow_mut()?.entries.pop() else { return Ok(()) };
            let keep = this.try_borrow()?.keep.clone();
            if error_type.is_none() {
                let report = entry.exit(this.py(), &keep)?;
                this.try_borrow_mut()?.report = Some(report);
            } else {
                entry.exit_on_error(this.py())?;
            }
            Ok(())
        })
    }
}
