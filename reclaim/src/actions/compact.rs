//! Compaction: small survivors leave the large segments they pin, by way of host RAM, so that it
//! needs no free VRAM.

use pyo3::prelude::*;

use super::run::Run;
use crate::error::ReclaimError;
use crate::frameworks::Caution;
use crate::frameworks::torch::gate::{Change, Gate};
use crate::frameworks::torch::lodging::Destination;
use crate::frameworks::torch::relocate::{Cargo, relocate};
use crate::frameworks::torch::{Torch, segments};
use crate::heap::reflect::imported;
use crate::machine;
use crate::place::{Amounts, Place};
use crate::report::Item;
use crate::transfer::Pace;

/// Half-way through, variables that the user never named are on the CPU, so Ctrl-C must wait.
const PACE: Pace = Pace { label: "Compacting", interruptible: false };

pub fn compact(run: &mut Run<'_>) -> PyResult<()> {
    let py = run.notebook.names.py();
    let Some(torch) = Torch::if_imported(py)? else { return Ok(()) };
    run.trim()?;
    let sparse = segments::sparse(py)?;
    if sparse.is_empty() {
        return Ok(());
    }
    let survey = run.survey(&[])?;
    if Caution::of(&survey).captured_graph {
        run.notes
            .add("nothing was compacted, because a live CUDA graph may point at those tensors");
        return Ok(());
    }

    let (storages, gate) =
        (segments::Storages::of(&survey), Gate::new(&survey, &torch, &[], Change::Move));
    let (mut cargo, mut room) = (Vec::new(), machine::ram()?.room_bytes());
    for segment in sparse {
        // One block that must stay makes moving the others pointless.
        let mut leaving = Ok(Vec::new());
        for block in segment.blocks.iter().filter(|block| block.is_allocated()) {
            let found = storages.at(block).and_then(|node| Some((node, survey.heap.buffer(node)?)));
            let checked = match found {
                Some((node, buffer)) => gate.check(node)?.map(|aliases| (aliases, buffer)),
                None => Err("no path leads to it".to_owned()),
            };
            leaving = leaving.and_then(|mut leaving| {
                checked.map(|checked| leaving.push(checked)).map(|()| leaving)
            });
        }
        match leaving.and_then(|leaving| {
            room.checked_sub(segment.live_bytes())
                .map(|left| (leaving, left))
                .ok_or("RAM is short".into())
        }) {
            Ok((leaving, left)) => {
                room = left;
                leaving.into_iter().try_for_each(|(aliases, buffer)| {
                    Cargo::new(aliases, buffer).map(|one| cargo.push(one))
                })?;
            }
            Err(reason) => run.report.skipped.push(Item::new(
                format!("a segment pinned by a tensor: {reason}"),
                Place::Gpu(segment.device),
                segment.total_size,
            )),
        }
    }
    drop(gate);
    drop(survey);

    cargo.iter_mut().for_each(|one| one.destination = Destination::Allocated(Place::Host));
    relocate(&torch, &mut cargo, None, PACE)?;
    // Any Python code that ran here could raise a pending Ctrl-C, so the cache is emptied natively.
    let emptied = torch.native.call_method0("_cuda_emptyCache");
    cargo.iter_mut().for_each(|one| one.destination = Destination::Allocated(one.origin));
    relocate(&torch, &mut cargo, None, PACE).map_err(|error| {
        ReclaimError::new_err(format!("some tensors are whole but parked in RAM, as they could not go back ({error}). Run restore()"))
    })?;
    let moved: Amounts = cargo.iter().map(|one| (one.origin, one.bytes as u64)).collect();
    run.report.moved =
        moved.iter().map(|(place, bytes)| Item::new("Compacted", place, bytes)).collect();
    emptied.map(drop)
}

/// The most that compaction could give back on one GPU.
pub fn compaction_gain(py: Python<'_>, place: Place) -> PyResult<u64> {
    let sparse =
        imported(py, "torch").map(|_| segments::sparse(py)).transpose()?.unwrap_or_default();
    let here = sparse.iter().filter(|segment| Place::Gpu(segment.device) == place);
    Ok(here.map(|segment| segment.total_size - segment.live_bytes()).sum())
}
