//! `with scope():` deletes the names that its block creates.

use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::free::sweep;
use super::run::Run;
use crate::error::guarded;
use crate::heap::reflect::text;
use crate::notebook::{Notebook, Target, split_names};
use crate::report::Report;

/// Deletes the variables made inside it, and frees what nothing else reaches.
#[pyclass(name = "scope", module = "reclaim")]
pub struct Scope {
    keep: Vec<String>,
    existing: FxHashSet<String>,
    /// What leaving the scope freed.
    #[pyo3(get)]
    report: Option<Report>,
}

#[pymethods]
impl Scope {
    #[new]
    #[pyo3(signature = (keep=None))]
    fn new(keep: Option<Bound<'_, PyAny>>) -> PyResult<Self> {
        let typed: Vec<String> = match keep {
            Some(keep) => match text(&keep) {
                Some(names) => vec![names],
                None => {
                    keep.try_iter()?.map(|name| name?.extract()).collect::<PyResult<_>>().map_err(
                        |_| {
                            pyo3::exceptions::PyTypeError::new_err(
                                "keep takes names, as in scope(keep=[\"score\"])",
                            )
                        },
                    )?
                }
            },
            None => Vec::new(),
        };
        let keep = typed.iter().flat_map(|names| split_names(names)).map(str::to_owned).collect();
        Ok(Self { keep, existing: FxHashSet::default(), report: None })
    }

    fn __enter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let names = Notebook::current(this.py())?.names.keys();
        this.try_borrow_mut()?.existing = names.iter().filter_map(|name| text(&name)).collect();
        Ok(this)
    }

    fn __exit__(
        this: &Bound<'_, Self>,
        error_type: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if !error_type.is_none() {
            return Ok(());
        }
        guarded(|| {
            let (py, notebook) = (this.py(), Notebook::current(this.py())?);
            let scope = this.try_borrow()?;
            // A misspelt name in `keep` would lose the very result it was meant to save.
            Target::resolve(
                &notebook,
                scope.keep.iter().map(|name| pyo3::types::PyString::new(py, name).into_any()),
            )?;
            let is_new = |name: &String| {
                !scope.existing.contains(name)
                    && !scope.keep.contains(name)
                    && !name.starts_with("__")
            };
            let created: FxHashSet<String> = (notebook.variables().into_iter())
                .filter(|(name, value)| {
                    is_new(name) && !value.is(this) && !notebook.is_shells_name(name)
                })
                .map(|(name, _)| name)
                .collect();
            drop(scope);

            let mut run = Run::begin(notebook, false)?;
            if !run.is_halted() {
                sweep(&mut run, &|name| created.contains(name), true)?;
            }
            this.try_borrow_mut()?.report = Some(run.finish()?);
            Ok(())
        })
    }
}
