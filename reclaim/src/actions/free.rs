//! `free_all()` and `track()`.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use itertools::Itertools;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::plan::{Plan, WORTH_DROPPING_BYTES};
use super::run::Run;
use crate::error::guarded;

use crate::notebook::{Notebook, Target};
use crate::report::Report;
use crate::survey::Holder;

/// Hidden references can hide a compiler's cache, which can hide a cycle of gradients.
const MOST_WALKS: usize = 3;

fn tracked() -> MutexGuard<'static, BTreeSet<String>> {
    static NAMES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    NAMES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives back all the memory that no variable needs.
#[pyfunction]
#[pyo3(signature = (dry_run=false, compact=false))]
pub fn free_all(py: Python<'_>, dry_run: bool, compact: bool) -> PyResult<Report> {
    guarded(|| {
        let mut run = Run::begin(Notebook::current(py)?, dry_run)?;
        if !run.is_halted() {
            let names = tracked().clone();
            sweep(&mut run, &|name| names.contains(name), false)?;
            tracked().retain(|name| dry_run || !names.contains(name));
            if compact && !dry_run {
                super::compact::compact(&mut run)?;
            }
        }
        run.finish()
    })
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

/// Deletes the `leaving` variables and drops large hidden references. With `only_theirs`, a hidden
/// reference goes only for holding what those variables held.
pub fn sweep(run: &mut Run<'_>, leaving: &dyn Fn(&str) -> bool, only_theirs: bool) -> PyResult<()> {
    for _ in 0..MOST_WALKS {
        let survey = run.survey(&[])?;
        let variables = survey.variables(leaving).collect_vec();
        let is_theirs = |node| {
            survey.ownership.holders(node).iter().any(|id| variables.binary_search(id).is_ok())
        };
        let plan = Plan::new(
            &survey,
            &variables,
            |node| {
                !only_theirs || is_theirs(node) || survey.holders_of(node).all(Holder::is_a_cache)
            },
            WORTH_DROPPING_BYTES,
        );
        run.record(&survey, &plan, "garbage")?;
        if !run.execute(plan, survey)? {
            break;
        }
    }
    Ok(())
}
