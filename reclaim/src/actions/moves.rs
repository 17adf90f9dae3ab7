//! `park()`, `spill()` and `restore()`.

use std::path::PathBuf;

use bytesize::ByteSize;
use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::fit::on_request;
use super::move_plan::{MovePlan, MoveRequest};
use super::run::Run;
use crate::base::{Amounts, Offload, Place, ReclaimError, ram, registry};
use crate::heap::Buffer;
use crate::notebook::{Notebook, Target};
use crate::offload::{self, Destination, MoveItem, MoveOptions, Refusal};
use crate::report::{Item, Report};
use crate::survey::{GraphCapture, Survey};
use crate::traits::Compactor;

#[derive(Clone, Copy, PartialEq)]
pub enum Move {
    ParkAnywhere,
    ParkInRam,
    ParkOnDisk,
    Spill,
    Restore,
}

impl Move {
    pub fn carry_out(
        self,
        targets: &Bound<'_, PyTuple>,
        folder: Option<PathBuf>,
        force: bool,
    ) -> PyResult<Report> {
        let (py, notebook) = (targets.py(), Notebook::current(targets.py())?);
        let targets = Target::resolve(&notebook, targets)?;
        let mut run = Run::begin(notebook, false)?;
        if run.is_halted() {
            return run.finish();
        }
        let wants = |buffer, origin| self.wants(buffer, origin, !targets.is_empty());
        let request = MoveRequest {
            targets: &targets,
            wants: &wants,
            is_restoring: self == Self::Restore,
            force,
            keeps_addresses: matches!(self, Self::Spill | Self::Restore),
        };
        let options = MoveOptions {
            label: self.words().0,
            folder: folder.as_deref(),
            is_interruptible: true,
        };
        // A look at the variables alone is proof enough if it explains every reference.
        let mut is_done = false;
        if !targets.is_empty()
            && !registry::active::<dyn GraphCapture>(py).any(|it| it.may_have_captured(py))
        {
            let survey = run.survey_variables(&targets)?;
            is_done = self.attempt(&mut run, &survey, &request, &options)?;
        }
        if !is_done {
            let survey = run.survey(&targets)?;
            self.attempt(&mut run, &survey, &request, &options)?;
        }
        run.finish()
    }

    /// Returns false, with nothing done, if it takes a survey of the whole heap.
    fn attempt<'py>(
        self,
        run: &mut Run<'py>,
        survey: &Survey<'py>,
        request: &MoveRequest<'_, 'py>,
        options: &MoveOptions<'_>,
    ) -> PyResult<bool> {
        let mut plan = MovePlan::new(survey, request)?;
        if plan.needs_whole_heap && !survey.is_whole {
            return Ok(false);
        }
        self.choose_destinations(plan.items())?;
        let mut items = plan.items().map(|item| *item).collect_vec();
        let mut selections = plan.selections.iter_mut().map(Box::as_mut).collect_vec();
        let outcome = offload::run(survey.heap.py(), &mut selections, options);
        drop(plan.selections);
        let failures = outcome.map_err(|error| explain_shortage(error, &items, run))?;
        items.retain(|item| failures.iter().all(|failure| failure.0 != item.node));
        plan.refusals.extend(failures);
        let mut arrived = on_request::carry_out(run, survey, &plan.paged, self == Self::Spill)?;
        arrived.extend(amounts(&items).iter());
        run.report.moved =
            arrived.iter().map(|(place, bytes)| Item::new(self.words().1, place, bytes)).collect();
        if !plan.overflowed.is_empty() {
            for framework in survey.seen::<dyn Compactor>() {
                framework.bring_to_vram(survey, &mut plan.overflowed, &mut run.report)?;
            }
            plan.refusals.extend(
                plan.overflowed
                    .iter()
                    .map(|&node| (node, "only its own framework could move it".into())),
            );
        }
        self.report(run, survey, request.targets, &items, plan.refusals);
        Ok(true)
    }

    fn report<'py>(
        self,
        run: &mut Run<'py>,
        survey: &Survey<'py>,
        targets: &[Target<'py>],
        moved: &[MoveItem],
        refusals: Vec<Refusal>,
    ) {
        for (node, reason) in refusals {
            run.report.skip(reason, survey.heap.amounts_around(node));
        }
        if self == Self::ParkOnDisk {
            let buffers = moved.iter().filter_map(|item| survey.heap.buffer(item.node));
            run.expect(Place::Host, buffers.map(|buffer| buffer.bytes_at(Place::Host)).sum());
        }
        if run.report.moved.is_empty() && run.report.skipped.is_empty() && survey.unseen.is_empty()
        {
            run.notes.add(self.words().2);
        }
        if !targets.is_empty() {
            let named = survey.variables_of(targets);
            run.report.affected =
                survey.variables_holding(moved.iter().map(|it| it.node), |id| !named.contains(&id));
        }
    }

    /// While it runs, when it is done, and when there was nothing to do.
    fn words(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Spill => ("Spilling", "Spilled", "nothing there is on a GPU"),
            Self::Restore => ("Restoring", "Restored", "nothing there is parked or spilled"),
            Self::ParkOnDisk => ("Parking", "Parked", "nothing there is on a GPU or in RAM"),
            Self::ParkAnywhere | Self::ParkInRam => {
                ("Parking", "Parked", "nothing there is on a GPU; to=\"disk\" parks host data")
            }
        }
    }

    fn wants(self, buffer: Buffer, origin: Place, is_named: bool) -> bool {
        let is_on_a_device = buffer.place.is_gpu() || buffer.offload == Some(Offload::Spilled);
        match self {
            Self::ParkAnywhere | Self::ParkInRam => is_on_a_device,
            Self::ParkOnDisk => {
                is_on_a_device
                    || buffer.bytes_at(Place::Host) > 0 && (is_named || buffer.offload.is_some())
            }
            Self::Spill => origin.is_gpu() && buffer.offload != Some(Offload::Spilled),
            Self::Restore => buffer.offload.is_some(),
        }
    }

    /// Checks the room in RAM first: running out of it kills the kernel.
    fn choose_destinations<'a>(
        self,
        items: impl Iterator<Item = &'a mut MoveItem>,
    ) -> PyResult<()> {
        let (room, mut needed) = (ram::now()?.room_bytes(), 0);
        for item in items {
            let fits = needed + item.bytes as u64 <= room;
            item.destination = match (self, item.origin) {
                (Self::Spill, Place::Gpu(device)) => Destination::Mapped(device),
                (Self::Restore | Self::Spill, origin) => Destination::Allocated(origin),
                (Self::ParkInRam, _) => Destination::Allocated(Place::Host),
                (Self::ParkAnywhere, _) if fits => Destination::Allocated(Place::Host),
                _ => Destination::File,
            };
            if item.destination.place() == Place::Host {
                needed += item.bytes as u64;
            }
        }
        if needed > room {
            return Err(ReclaimError::new_err(format!(
                "nothing was moved, because it needs {} of RAM and only {} can be spared. Park something to disk, or move less",
                ByteSize(needed),
                ByteSize(room),
            )));
        }
        Ok(())
    }
}

fn amounts(items: &[MoveItem]) -> Amounts {
    items.iter().map(|item| (item.destination.place(), item.bytes as u64)).collect()
}

/// Gives back the room that was reserved before it ran out.
fn explain_shortage(error: PyErr, items: &[MoveItem], run: &mut Run<'_>) -> PyErr {
    let py = run.notebook.names.py();
    if let Err(interrupted) = run.trim() {
        return interrupted;
    }
    if !crate::notebook::is_out_of_memory(error.value(py)) {
        return error;
    }
    let needed = amounts(items);
    let mut needed = needed.iter().map(|(place, bytes)| format!("{} on {place}", ByteSize(bytes)));
    let explained = ReclaimError::new_err(format!(
        "nothing was moved, because there is no room for {}. Run free_all(), or park or release something else, then try again",
        needed.join(" and "),
    ));
    explained.set_cause(py, Some(error));
    explained
}
