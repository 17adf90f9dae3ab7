//! `track()`: variables for the next `free_all()` to delete.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use itertools::Itertools;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::guarded;
use crate::notebook::{Notebook, Target};

fn tracked() -> MutexGuard<'static, BTreeSet<String>> {
    static NAMES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    NAMES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Marks variables for the next `free_all()` to delete.
#[pyfunction]
#[pyo3(signature = (*targets))]
pub fn track(targets: &Bound<'_, PyTuple>) -> PyResult<()> {
    guarded(|| {
        let targets = Target::resolve(&Notebook::current(targets.py())?, targets)?;
        if let Some(nameless) = targets.iter().find(|target| target.names.is_empty()) {
            let problem = format!(
                "{} is not the value of any variable, so there is no name to track",
                nameless.label()
            );
            return Err(PyValueError::new_err(problem));
        }
        let names = targets.into_iter().flat_map(|target| target.names).collect_vec();
        tracked().extend(names);
        Ok(())
    })
}

pub fn names(_notebook: &Notebook<'_>) -> BTreeSet<String> {
    tracked().clone()
}

pub fn forget(names: &BTreeSet<String>) {
    tracked().retain(|name| !names.contains(name));
}
