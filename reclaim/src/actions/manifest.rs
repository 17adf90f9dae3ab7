//! Decides what a move takes with it, and passes each buffer through the gate.

use itertools::Itertools;
use pyo3::prelude::*;

use super::run::Run;
use crate::error::ReclaimError;
use crate::frameworks::Caution;
use crate::frameworks::numpy::ARRAY;
use crate::frameworks::torch::gate::{Change, Gate};
use crate::frameworks::torch::relocate::Cargo;
use crate::frameworks::torch::{self, STORAGE, Torch, models};
use crate::heap::{Buffer, Node};
use crate::notebook::{Role, Target};
use crate::place::{Amounts, Place};
use crate::report::Item;
use crate::survey::Survey;
use crate::transfer::arrays::{Array, SMALLEST_BYTES};
use crate::transfer::away::SPILLED;

/// Which buffers a move is about.
pub struct Order<'a> {
    pub wants: &'a dyn Fn(Buffer) -> bool,
    /// Whether to leave alone what another model shares, as that model would stop working.
    pub spares_other_models: bool,
    pub force: bool,
}

#[derive(Default)]
pub struct Manifest<'py> {
    pub cargo: Vec<Cargo<'py>>,
    pub arrays: Vec<Array<'py>>,
    /// Of the cargo and arrays, the bytes that are now in host RAM.
    pub host_bytes: u64,
    skipped: Vec<(String, Buffer)>,
    affected: Vec<String>,

    needs_a_wider_look: bool,
}

impl<'py> Manifest<'py> {
    /// Looks at the variables alone first. That is proof enough if it explains every reference.
    pub fn draw_up(
        run: &mut Run<'py>,
        torch: Option<&Torch<'py>>,
        targets: &[Target<'py>],
        order: &Order<'_>,
    ) -> PyResult<Self> {
        let py = run.notebook.names.py();
        let mut manifest = None;
        if !targets.is_empty() && !torch::has_ever_captured(py)? {
            let survey = run.survey_variables(targets)?;
            manifest = Some(Self::of(&survey, torch, targets, order)?)
                .filter(|manifest| !manifest.needs_a_wider_look);
        }
        let mut manifest = match manifest {
            Some(manifest) => manifest,
            None => Self::of(&run.survey(targets)?, torch, targets, order)?,
        };
        for (reason, buffer) in manifest.skipped.drain(..) {
            run.report.skip(reason, Some(buffer));
        }
        run.report.affected = std::mem::take(&mut manifest.affected);
        Ok(manifest)
    }

    fn of(
        survey: &Survey<'py>,
        torch: Option<&Torch<'py>>,
        targets: &[Target<'py>],
        order: &Order<'_>,
    ) -> PyResult<Self> {
        let heap = &survey.heap;
        let named = survey.variables_of(targets);
        let is_wanted = |&node: &Node| heap.buffer(node).is_some_and(order.wants);
        let mut this = Self::default();
        let chosen = if targets.is_empty() {
            let is_alive =
                |&node: &Node| survey.holders_of(node).any(|holder| holder.role != Role::Garbage);
            heap.buffers().map(|(node, _)| node).filter(is_wanted).filter(is_alive).collect_vec()
        } else {
            let nodes =
                targets.iter().filter_map(|target| heap.node_of(&target.object)).collect_vec();
            let contents = torch::contents(survey, &nodes, &named, order.spares_other_models);
            for (storage, model) in
                contents.shared.into_iter().filter(|shared| is_wanted(&shared.0))
            {
                this.skip(
                    survey,
                    storage,
                    format!("{} shares it; name that too", models::owner(survey, model, &named)),
                );
            }
            contents.storages.into_iter().filter(is_wanted).collect()
        };

        let on_a_device = |&node: &Node| {
            heap.buffer(node)
                .is_some_and(|buffer| buffer.place.is_gpu() || buffer.away == Some(SPILLED))
        };
        if !order.force && Caution::of(survey).captured_graph && chosen.iter().any(on_a_device) {
            return Err(ReclaimError::new_err(
                "nothing was moved, because a CUDA graph is alive and would go on using the old addresses. Delete the \
                 graph (for torch.compile, call torch.compiler.reset()), or pass force=True if it does not use these tensors",
            ));
        }

        let gate = torch.map(|torch| Gate::new(survey, torch, targets, Change::Move));
        let threads = survey.threads_that_may_touch(true);
        let mut taken = Vec::new();
        for node in chosen {
            let Some(buffer) = heap.buffer(node) else { continue };
            let outcome = match (heap.kind(node), &gate) {
                // Such as a table's column names, which are not worth a file or a line.
                (kind, _)
                    if buffer.bytes < SMALLEST_BYTES
                        && buffer.place == Place::Host
                        && buffer.away.is_none()
                        && (buffer.borrowed || kind != Some(STORAGE)) =>
                {
                    continue;
                }
                (Some(STORAGE), Some(gate)) => match gate.check(node)? {
                    Ok(aliases) => {
                        // The array that it borrows from may be anywhere.
                        this.needs_a_wider_look |= buffer.borrowed && buffer.away.is_none();
                        this.cargo.push(Cargo::new(aliases, buffer)?);
                        Ok(())
                    }
                    Err(reason) => {
                        this.needs_a_wider_look = true;
                        Err(reason)
                    }
                },

                (Some(ARRAY), _) => match threads.obstacle(node) {
                    Some(reason) => Err(reason),
                    None => Array::check(heap.object(node), buffer)?
                        .map(|array| this.arrays.push(array)),
                },
                (kind, _) => Err(format!("a {} cannot be moved", kind.unwrap_or("buffer"))),
            };
            match outcome {
                Ok(()) => taken.push(node),
                Err(reason) => this.skip(survey, node, reason),
            }
        }
        let in_ram = taken
            .iter()
            .filter_map(|&node| heap.buffer(node))
            .filter(|buffer| buffer.place == Place::Host);
        this.host_bytes = in_ram.map(|buffer| buffer.bytes).sum();
        if !targets.is_empty() {
            this.affected = survey.variables_holding(taken, |id| !named.contains(&id));
        }
        Ok(this)
    }

    fn skip(&mut self, survey: &Survey<'_>, node: Node, reason: String) {
        self.skipped.extend(survey.heap.buffer(node).map(|buffer| (reason, buffer)));
    }

    /// A line for each place that the cargo is bound for.
    pub fn items(&self, verb: &str, arrays_to: Place) -> Vec<Item> {
        let cargo = self.cargo.iter().map(|cargo| (cargo.place(), cargo.bytes as u64));
        let amounts: Amounts =
            cargo.chain(self.arrays.iter().map(|array| (arrays_to, array.bytes))).collect();
        amounts.iter().map(|(place, bytes)| Item::new(verb, place, bytes)).collect()
    }
}
