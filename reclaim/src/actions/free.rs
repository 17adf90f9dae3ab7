//! `free_all()`.

use itertools::Itertools;
use pyo3::prelude::*;

use super::plan::{Plan, WORTH_DROPPING_BYTES};
use super::run::Run;
use super::track;
use crate::error::guarded;
use crate::notebook::Notebook;
use crate::report::Report;
use crate::survey::Holder;

/// Hidden references can hide a compiler's cache, which can hide a cycle of gradients.
const MOST_WALKS: usize = 3;

/// Gives back all the memory that no variable needs.
#[pyfunction]
#[pyo3(signature = (dry_run=false, compact=false))]
pub fn free_all(py: Python<'_>, dry_run: bool, compact: bool) -> PyResult<Report> {
    guarded(|| {
        let mut run = Run::begin(Notebook::current(py)?, dry_run)?;
        if !run.is_halted() {
            let names = track::names(&run.notebook);
            sweep(&mut run, &|name| names.contains(name), false)?;
            if !dry_run {
                track::forget(&names);
            }
            if compact && !dry_run {
                super::compact::compact(&mut run)?;
            }
        }
        run.finish()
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
