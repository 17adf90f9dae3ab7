//! `with scope():` deletes the names that its block creates.

use itertools::Itertools;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyString;
use rustc_hash::FxHashSet;

use super::free::sweep;
use super::run::Run;
use crate::error::guarded;
use crate::heap::reflect::{defining_module, text};
use crate::notebook::{Caller, Notebook, Target, split_names};
use crate::report::Report;

type Variables<'py> = Vec<(String, Bound<'py, PyAny>)>;

/// Deletes the variables made inside it, and frees what nothing else reaches.
#[pyclass(name = "scope", module = "reclaim")]
#[derive(Default)]
pub struct Scope {
    keep: Vec<String>,
    earlier_globals: FxHashSet<String>,
    earlier_locals: FxHashSet<String>,
    /// What leaving the scope freed.
    #[pyo3(get)]
    report: Option<Report>,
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
        guarded(|| {
            let notebook = Notebook::current(this.py())?;
            let locals = Caller::current(&notebook).map(|caller| caller.locals()).transpose()?;
            let mut scope = this.try_borrow_mut()?;
            scope.earlier_globals =
                notebook.names.keys().iter().filter_map(|name| text(&name)).collect();
            scope.earlier_locals = locals.into_iter().flatten().map(|(name, _)| name).collect();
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
        if !error_type.is_none() {
            return Ok(());
        }
        guarded(|| {
            let (py, notebook) = (this.py(), Notebook::current(this.py())?);
            let (scope, caller) = (this.try_borrow()?, Caller::current(&notebook));
            // A misspelt name in `keep` would lose the very result it was meant to save.
            Target::resolve(
                &notebook,
                scope.keep.iter().map(|name| PyString::new(py, name).into_any()),
            )?;
            let own_module = notebook.names.get_item("__name__")?.as_ref().and_then(text);
            let created = |variables: Variables<'_>, earlier: &FxHashSet<String>| {
                let is_new = |name: &String| {
                    !earlier.contains(name) && !scope.keep.contains(name) && !name.starts_with("__")
                };
                // An import holds nothing of its own, and what is kept may need it.
                let is_imported = |value: &Bound<'_, PyAny>| {
                    value.is_instance_of::<PyModule>()
                        || defining_module(value).is_some_and(|module| Some(module) != own_module)
                };
                let new = variables
                    .into_iter()
                    .filter(|(name, value)| is_new(name) && !value.is(this) && !is_imported(value));
                new.map(|(name, _)| name).collect_vec()
            };
            let mut globals: FxHashSet<String> =
                created(notebook.variables(), &scope.earlier_globals).into_iter().collect();
            globals.retain(|name| !notebook.is_shells_name(name));
            let locals = caller.as_ref().map(Caller::locals).transpose()?.unwrap_or_default();
            let locals = created(locals, &scope.earlier_locals);
            drop(scope);

            let mut run = Run::begin(notebook, false)?;
            if !run.is_halted() {
                caller.map(|caller| caller.delete_locals(&locals)).transpose()?;
                sweep(&mut run, &|name| globals.contains(name), true)?;
            }
            this.try_borrow_mut()?.report = Some(run.finish()?);
            Ok(())
        })
    }
}
