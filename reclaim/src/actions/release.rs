//! `release()`: deletes a variable and frees its memory, whoever else holds it.

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::free::sweep;
use super::plan::Plan;
use super::run::Run;
use crate::base::{MIB, Role};
use crate::heap::{HolderId, Kind, Node};
use crate::notebook::{Notebook, Target};
use crate::report::Report;
use crate::survey::Survey;
use crate::traits::{ReleaseRequest, Releaser, Taken};

const LISTED_HOLDERS: usize = 4;

pub fn release(targets: &Bound<'_, PyTuple>, dry_run: bool) -> PyResult<Report> {
    let notebook = Notebook::current(targets.py())?;
    if targets.is_empty() {
        return Err(PyTypeError::new_err(
            "say what to release, as in release(\"model\"); holders() lists what holds memory",
        ));
    }
    let targets = Target::resolve(&notebook, targets)?;
    let mut run = Run::begin(notebook, dry_run)?;
    if !run.is_halted() {
        let survey = run.survey(&targets)?;
        let plan = Release::new(&survey, &targets).carry_out(&mut run)?;
        drop(targets);
        if run.execute(plan, survey)? {
            let next = run.report.next.clone();
            sweep(&mut run, &|_| false, true)?;
            run.report.next = next;
        }
    }
    run.finish()
}

struct Release<'a, 'py> {
    survey: &'a Survey<'py>,
    targets: &'a [Target<'py>],
    variables: Vec<HolderId>,
    reach: FixedBitSet,
    label: String,
}

impl<'a, 'py> Release<'a, 'py> {
    fn new(survey: &'a Survey<'py>, targets: &'a [Target<'py>]) -> Self {
        Self {
            variables: survey.variables_of(targets),
            reach: survey.reach_of(targets),
            label: targets.iter().map(Target::label).unique().join(", "),
            survey,
            targets,
        }
    }

    fn carry_out(&self, run: &mut Run<'py>) -> PyResult<Plan> {
        let survey = self.survey;
        for target in self.targets.iter().filter(|target| !survey.holds_memory(target)) {
            run.notes.add(format!("{} holds no tensors or arrays", target.label()));
        }
        let mut plan =
            Plan::new(survey, &self.variables, |node| self.reach.contains(node as usize), 1);
        let releasers = survey.seen::<dyn Releaser>();
        // A target that was passed itself lives until we return, and with it all that it refers to.
        let outlives_the_call =
            self.targets.iter().any(|target| target.passed_itself && !target.names.is_empty());
        let request = ReleaseRequest {
            targets: self.targets,
            variables: &self.variables,
            label: &self.label,
            is_held_by_the_call: &|node| {
                outlives_the_call && self.reach.contains(node as usize) && plan.frees(node)
            },
        };
        let taken: Vec<Taken<'_>> =
            releasers.iter().map(|it| it.take(survey, &request)).try_collect()?;

        let objects = taken.iter().flat_map(|taken| &taken.objects).copied();
        run.report.affected = survey.variables_holding(objects, |id| !plan.drops(id));
        for taken in &taken {
            taken.buffers.iter().for_each(|&buffer| plan.mark_freed(buffer));
            for (node, reason) in
                taken.refusals.iter().unique_by(|it| survey.heap.enclosing(it.0).unwrap_or(it.0))
            {
                plan.mark_kept(*node);
                run.report.skip(reason.clone(), survey.heap.amounts_around(*node));
            }
        }
        let takeable = releasers.iter().map(|it| it.kind()).collect_vec();
        self.keep_what_was_passed(&takeable, &mut plan, &mut run.report);
        run.record(survey, &plan, &self.label)?;
        let kept = taken.iter().flat_map(|taken| &taken.keepers).copied().collect_vec();
        self.name_the_rest(&plan, &kept, run);

        if !run.report.dry_run {
            taken.into_iter().filter_map(|taken| taken.commit).try_for_each(|commit| commit())?;
        }
        Ok(plan)
    }

    /// Only the `takeable` kinds can be taken from an object that our caller still holds.
    fn keep_what_was_passed(&self, takeable: &[Kind], plan: &mut Plan, report: &mut Report) {
        let heap = &self.survey.heap;
        let passed = self.targets.iter().filter(|target| target.passed_itself);
        let reach = self.survey.reach(passed.filter_map(|target| heap.node_of(&target.object)));
        for (node, _) in heap.buffers() {
            if reach.contains(node as usize)
                && plan.frees(node)
                && !takeable.iter().any(|kind| heap.is(node, *kind))
            {
                plan.mark_kept(node);
                let reason = "this call holds it until it returns: run free_all() now, and next \
                              time pass the name in quotes";
                report.skip(reason.into(), heap.amounts_around(node));
            }
        }
    }

    /// Says who keeps the rest of what the targets reached, and the command that would free it.
    fn name_the_rest(&self, plan: &Plan, kept: &[(Node, HolderId)], run: &mut Run<'py>) {
        let survey = self.survey;
        let variables = |ids: Vec<HolderId>| {
            let holders =
                ids.into_iter().unique().filter(|&id| !plan.drops(id)).map(|id| survey.holder(id));
            let variables = holders.filter(|holder| holder.role == Role::Variable);
            variables.map(|holder| holder.name.as_str()).take(LISTED_HOLDERS).collect_vec()
        };
        for (node, keepers) in kept.iter().copied().into_group_map().into_iter().sorted() {
            let mut reason = format!(
                "its values are kept by {}",
                keepers.iter().map(|&id| &survey.holder(id).name).join(", ")
            );
            let names = variables(keepers);
            if !names.is_empty() {
                reason += &format!("; {} frees them", survey.notebook.command("release", &names));
            }
            run.report.skip(reason, survey.heap.amounts_around(node));
        }

        let kept_buffers: FixedBitSet = kept.iter().map(|&(node, _)| node as usize).collect();
        let stays = |node: Node| self.reach.contains(node as usize) && !plan.frees(node);
        let is_kept = |node: Node| kept_buffers.contains(node as usize);
        let rest = survey.heap.buffers().filter(|&(node, _)| stays(node) && !is_kept(node));
        let by_set = survey.ownership.by_set(rest.map(|(node, buffer)| (node, buffer.bytes)));
        let largest = by_set.iter().position_max().filter(|&set| by_set[set] >= MIB);
        let mut names =
            variables(largest.map_or(Vec::new(), |set| survey.ownership.sets.members(set as u32)));
        if names.is_empty() {
            let kept_bytes = survey.heap.amounts(is_kept).total();
            names =
                variables(kept.iter().filter(|_| kept_bytes >= MIB).map(|&(_, id)| id).collect());
        } else {
            run.notes.add(format!(
                "some of what {} referred to stays with {}",
                self.label,
                names.join(", ")
            ));
        }
        if !names.is_empty() {
            run.report.next = Some(survey.notebook.command("release", &names));
        }
    }
}
