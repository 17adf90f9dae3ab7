//! `holders()`: who holds what.

use itertools::Itertools;
use pyo3::prelude::*;

use super::plan::WORTH_DROPPING_BYTES;
use crate::base::notes::Notes;
use crate::base::place::Amounts;
use crate::base::registry::ask;
use crate::notebook::{Notebook, Target};
use crate::report::{Holders, Item, Total};
use crate::survey::{Listing, Survey};
use crate::traits;
use crate::traits::Pool;

pub fn holders(py: Python<'_>, target: Option<Bound<'_, PyAny>>) -> PyResult<Holders> {
    let (notebook, mut notes) = (Notebook::current(py)?, Notes::default());
    let targets = Target::resolve(&notebook, target)?;
    let survey = Survey::take(&notebook, &targets, &mut notes)?;
    let reach = survey.reach_of(&targets);
    let counts = |node| targets.is_empty() || reach.contains(node as usize);
    let listing = Listing::new(&survey, &counts, |_| true);
    let rows = listing.rows(&mut notes)?;

    let target = (!targets.is_empty()).then(|| targets.iter().map(Target::label).join(", "));
    let found = survey
        .heap
        .buffers()
        .filter(|&(node, _)| counts(node))
        .flat_map(|(_, buffer)| buffer.amounts())
        .collect();
    let totals = match &target {
        Some(_) => account(&found, &Amounts::default(), Vec::new()),
        None => {
            let allocated = traits::usages(py, &mut notes)?
                .into_iter()
                .map(|(_, usage)| (usage.place, usage.live_bytes));
            let allocated = allocated.filter(|(place, _)| place.is_gpu()).collect();
            let overhead = ask::<dyn Pool, _>(py, &mut notes, "count its overhead", |framework| {
                framework.overhead(&survey)
            })?;
            account(
                &found,
                &allocated,
                overhead
                    .into_iter()
                    .flatten()
                    .map(|part| Item::new(part.name, part.place, part.bytes))
                    .collect(),
            )
        }
    };
    // What costs the user nothing comes first.
    let scarcest = rows.first().map(|row| row.device);
    let can_free = rows.iter().any(|row| {
        Some(row.device) == scarcest
            && row.is_reclaimable()
            && row.alone_bytes >= WORTH_DROPPING_BYTES
    });
    let next = match can_free {
        true => Some(notebook.free_command().into()),
        false => listing.next_command(&rows),
    };
    Ok(Holders { next, holders: rows, target, totals, notes: notes.into_lines() })
}

/// Sets what the walk found against what the frameworks say they have allocated.
fn account(found: &Amounts, allocated: &Amounts, overhead: Vec<Item>) -> Vec<Total> {
    let places = found.iter().chain(allocated.iter()).map(|(place, _)| place).sorted().dedup();
    let total = |place| {
        let overhead = overhead.iter().filter(|item| item.device == place).cloned().collect_vec();
        let explained_bytes = found.at(place) + overhead.iter().map(|item| item.bytes).sum::<u64>();
        Total {
            device: place,
            held_bytes: found.at(place),
            explained_bytes,
            allocated_bytes: Some(allocated.at(place)).filter(|&bytes| bytes > 0),
            unexplained_bytes: allocated.at(place).saturating_sub(explained_bytes),
            overhead,
        }
    };
    places.map(total).collect()
}
