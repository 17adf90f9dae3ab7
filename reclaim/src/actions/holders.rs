//! `holders()`: who holds what.

use itertools::Itertools;
use pyo3::prelude::*;

use super::plan::WORTH_DROPPING_BYTES;
use crate::base::{Amounts, Notes, Registered, ask};
use crate::notebook::{Notebook, Target};
use crate::report::{Holders, Item, Total};
use crate::survey::{Extent, Listing, Survey};
use crate::traits;
use crate::traits::Pool;

pub fn holders(py: Python<'_>, target: Option<Bound<'_, PyAny>>) -> PyResult<Holders> {
    let (notebook, mut notes) = (Notebook::current(py)?, Notes::default());
    let targets = Target::resolve(&notebook, target)?;
    let objects = targets.iter().map(|target| &target.object).collect_vec();
    let survey = Survey::take(&notebook, &objects, Extent::Everything, &mut notes)?;
    if survey.heap.unreadable > 0 {
        notes.add(format!("{} objects could not be inspected", survey.heap.unreadable));
    }
    let reach = survey.reach_of(&targets);
    let counts = |node| targets.is_empty() || reach.contains(node as usize);
    let listing = Listing::new(&survey, &counts, |_| true);
    let rows = listing.rows(&mut notes)?;

    let target = (!targets.is_empty()).then(|| targets.iter().map(Target::label).join(", "));
    let found = survey.heap.amounts(counts);
    let (mut allocated, mut overhead) = (Amounts::default(), Vec::new());
    if target.is_none() {
        let usages = traits::usages(py, &mut notes)?.into_iter().map(|(_, usage)| usage);
        allocated.extend(usages.filter(|it| it.place.is_gpu()).map(|it| (it.place, it.live_bytes)));
        let count = |pool: &Registered<dyn Pool>| pool.overhead(&survey);
        overhead = ask(py, &mut notes, "count its overhead", count)?.concat();
    }
    let totals = account(&found, &allocated, overhead);
    // What costs the user nothing comes first.
    let scarcest = rows.first().map(|row| row.device);
    let can_free = rows.iter().any(|row| {
        Some(row.device) == scarcest
            && row.is_reclaimable()
            && row.alone_bytes >= WORTH_DROPPING_BYTES
    });
    let next =
        if can_free { Some(notebook.free_command().into()) } else { listing.next_command(&rows) };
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
