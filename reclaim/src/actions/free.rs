//! `free_all()`.

use itertools::Itertools;
use pyo3::prelude::*;

use super::plan::{Plan, WORTH_DROPPING_BYTES};
use super::run::Run;
use super::track;
use crate::base::{Role, is_short_of_room, registry};
use crate::notebook::{LAST_TRACEBACK, Notebook};
use crate::report::Report;
use crate::survey::{Hazards, Survey};
use crate::traits::Compactor;

/// Hidden references can hide a compiler's cache, which can hide a cycle of gradients.
const MOST_WALKS: usize = 3;

pub fn free_all(py: Python<'_>, dry_run: bool, compact: bool) -> PyResult<Report> {
    let mut run = Run::begin(Notebook::current(py)?, dry_run)?;
    if !run.is_halted() {
        let names = track::names(&run.notebook);
        sweep(&mut run, &|name| names.contains(name), false)?;
        if !dry_run {
            track::forget(&names);
        }
        if compact && !dry_run {
            self::compact(&mut run)?;
        }
    }
    run.finish()
}

/// Deletes the `leaving` variables and drops large hidden references. With `only_theirs`, a hidden
/// reference goes only for holding what those variables held.
pub fn sweep(run: &mut Run<'_>, leaving: &dyn Fn(&str) -> bool, only_theirs: bool) -> PyResult<()> {
    let py = run.notebook.names.py();
    for _ in 0..MOST_WALKS {
        let survey = match run.survey(&[]) {
            Err(error) if is_short_of_room(py, &error) && !only_theirs && !run.report.dry_run => {
                make_room_and_look(run, leaving)?
            }
            survey => Some(survey?),
        };
        let Some(survey) = survey else { break };
        let variables = survey.variables(leaving).collect_vec();
        let plan = {
            let is_theirs = survey.ownership.any_holder(|id| variables.binary_search(&id).is_ok());
            let is_cached = survey.held_only_by(|holder| holder.is_cache);
            let of_interest = |node| !only_theirs || is_theirs(node) || is_cached(node);
            Plan::new(&survey, &variables, of_interest, WORTH_DROPPING_BYTES)
        };
        run.record(&survey, &plan, "garbage")?;
        let is_whole = survey.is_whole;
        if !(run.execute(plan, survey)? && is_whole) {
            break;
        }
    }
    Ok(())
}

/// After a real out-of-memory error, the traceback holds the very RAM that a walk would need.
fn make_room_and_look<'py>(
    run: &mut Run<'py>,
    leaving: &dyn Fn(&str) -> bool,
) -> PyResult<Option<Survey<'py>>> {
    let py = run.notebook.names.py();
    let has_traceback = run.notebook.has_traceback();
    run.drop_unseen(|root| match root.role {
        Role::Variable => leaving(&root.name),
        role => role == Role::Hidden && root.name == LAST_TRACEBACK && has_traceback,
    })?;
    let if_there_is_room = |survey| match survey {
        Err(error) if is_short_of_room(py, &error) => Ok(None),
        survey => PyResult::map(survey, Some),
    };
    if let Some(survey) = if_there_is_room(run.survey(&[]))? {
        return Ok(Some(survey));
    }
    let survey = if_there_is_room(run.survey_variables(&[]))?;
    run.notes.add(match survey {
        Some(_) => "RAM is short, so only variables and old outputs were looked at, and no library",
        None => {
            "RAM is too short to look at what holds it. Delete a large list or dict, then try again"
        }
    });
    Ok(survey)
}

fn compact(run: &mut Run<'_>) -> PyResult<()> {
    let py = run.notebook.names.py();
    run.trim()?;
    for framework in registry::active::<dyn Compactor>(py) {
        if framework.gain(py)?.total() == 0 {
            continue;
        }
        let survey = run.survey(&[])?;
        match Hazards::of(&survey).graph {
            Some(graph) => run.notes.add(format!(
                "nothing was compacted, because {} and may point at those tensors",
                graph.finding
            )),
            None => framework.compact(&survey, &mut run.report)?,
        }
    }
    Ok(())
}
