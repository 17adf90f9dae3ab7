//! `release()`: deletes a variable and frees its memory, whoever else holds it.

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::FxHashSet;

use super::free::sweep;
use super::plan::Plan;
use super::run::Run;
use crate::error::{guarded, survivable};
use crate::frameworks::torch::gate::{Aliases, Change, Gate};
use crate::frameworks::torch::{OPTIMIZER, STORAGE, Torch, models, property, rebind};

use crate::heap::{HolderId, Node};
use crate::notebook::{Notebook, Role, Target};
use crate::place::MIB;
use crate::report::Report;
use crate::survey::Survey;

const LISTED_HOLDERS: usize = 4;

/// Deletes the variables and frees their memory, whoever else holds it.
#[pyfunction]
#[pyo3(signature = (*targets, dry_run=false))]
pub fn release(targets: &Bound<'_, PyTuple>, dry_run: bool) -> PyResult<Report> {
    guarded(|| {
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
    })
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
        let (survey, py) = (self.survey, self.survey.heap.py());
        for target in self.targets.iter().filter(|target| !survey.holds_memory(target)) {
            run.notes.add(format!("{} holds no tensors or arrays", target.label()));
        }
        let mut plan =
            Plan::new(survey, &self.variables, |node| self.reach.contains(node as usize), 1);
        let torch = Torch::if_imported(py)?;
        let taken = match &torch {
            Some(torch) => self.take_storages(torch, &mut plan, &mut run.report)?,
            None => Vec::new(),
        };
        self.spare_what_was_passed(&mut plan, &mut run.report);
        run.record(survey, &plan, &self.label)?;
        self.name_the_rest(&plan, run);

        if let Some(torch) = torch.filter(|_| !run.report.dry_run && !taken.is_empty()) {
            let tombstone =
                py.import("reclaim._tombstone")?.call_method1("tombstone_class", (&self.label,))?;
            for aliases in &taken {
                if let Err(error) = survivable(py, rebind::entomb(&torch, aliases, &tombstone))? {
                    run.notes.add(format!(
                        "torch refused to release a tensor, so it is unchanged: {error}"
                    ));
                }
            }
            for optimizer in survey.heap.all(OPTIMIZER) {
                rebind::forget_state(survey.heap.object(optimizer), &tombstone)?;
            }
        }
        Ok(plan)
    }

    /// The storages to take from under their holders, which the plan then counts as gone.
    fn take_storages(
        &self,
        torch: &Torch<'py>,
        plan: &mut Plan,
        report: &mut Report,
    ) -> PyResult<Vec<Aliases<'py>>> {
        let (survey, heap) = (self.survey, &self.survey.heap);
        let nodes =
            self.targets.iter().filter_map(|target| heap.node_of(&target.object)).collect_vec();
        let property = property(survey, torch, &nodes, &self.variables)?;
        for (storage, model) in property.shared.into_iter().unique_by(|shared| shared.0) {
            report.skip(
                format!("{} shares it", models::owner(survey, model, &self.variables)),
                heap.buffer(storage),
            );
        }

        // A target that was passed itself lives until we return, and with it all that it refers to.
        let outlives_the_call =
            self.targets.iter().any(|target| target.passed_itself && !target.names.is_empty());
        let unreachable = heap.all(STORAGE).filter(|&node| {
            outlives_the_call && self.reach.contains(node as usize) && plan.dooms(node)
        });
        let wanted = property.storages.iter().copied().chain(unreachable).unique().collect_vec();

        let gate = Gate::new(survey, torch, self.targets, Change::Release);
        let (mut taken, mut affected, mut refused) = (Vec::new(), Vec::new(), FxHashSet::default());
        for storage in wanted {
            match gate.check(storage)? {
                Ok(aliases) => {
                    affected.push(storage);
                    plan.doom(storage);
                    taken.push(aliases);
                }
                Err(reason) => {
                    plan.spare(storage);
                    report.skip(
                        reason,
                        heap.enclosing_buffer(storage)
                            .filter(|buffer| refused.insert(buffer.address)),
                    );
                }
            }
        }
        report.affected = survey.variables_holding(affected, |id| !plan.drops(id));
        Ok(taken)
    }

    /// Only torch's memory can be taken from an object that our caller still holds.
    fn spare_what_was_passed(&self, plan: &mut Plan, report: &mut Report) {
        let heap = &self.survey.heap;
        let passed = self.targets.iter().filter(|target| target.passed_itself);
        let reach = self.survey.reach(passed.filter_map(|target| heap.node_of(&target.object)));
        for (node, buffer) in heap.buffers() {
            if reach.contains(node as usize) && plan.dooms(node) && !heap.is(node, STORAGE) {
                plan.spare(node);
                let reason = "this call holds it until it returns: run free_all() now, and next \
                              time pass the name in quotes";
                report.skip(reason.into(), Some(buffer));
            }
        }
    }

    /// Says who keeps the rest of what the targets reached, and the command that would free it.
    fn name_the_rest(&self, plan: &Plan, run: &mut Run<'py>) {
        let survey = self.survey;
        let stays =
            |&(node, _): &(Node, _)| self.reach.contains(node as usize) && !plan.dooms(node);
        let by_set = survey
            .heap
            .buffers()
            .filter(stays)
            .map(|(node, buffer)| (survey.ownership.set(node), buffer.bytes))
            .into_grouping_map()
            .sum();
        let Some((set, _)) = by_set
            .into_iter()
            .filter(|&(_, bytes)| bytes >= MIB)
            .max_by_key(|&(set, bytes)| (bytes, set))
        else {
            return;
        };
        let keepers = survey
            .ownership
            .members(set)
            .iter()
            .filter(|&&id| !plan.drops(id))
            .map(|&id| survey.holder(id));
        let names = keepers
            .filter(|holder| holder.role == Role::Variable)
            .map(|holder| holder.name.as_str())
            .take(LISTED_HOLDERS)
            .collect_vec();
        if !names.is_empty() {
            run.notes.add(format!(
                "some of what {} referred to stays with {}",
                self.label,
                names.join(", ")
            ));
            run.report.next = Some(survey.notebook.command("release", &names));
        }
    }
}
