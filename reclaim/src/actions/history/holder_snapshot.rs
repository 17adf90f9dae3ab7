//! Finds the holder that grew. Each snapshot is a walk of the heap, so they are rare.

use pyo3::prelude::*;

use super::log::Streak;
use crate::base::{Notes, Place};
use crate::notebook::Notebook;
use crate::report::{GrowingCell, HolderRow};
use crate::survey::{Extent, Listing, Survey};

pub struct HolderSnapshot(Vec<HolderRow>);

impl HolderSnapshot {
    pub fn take(py: Python<'_>) -> PyResult<Self> {
        let mut notes = Notes::default();
        let survey = Survey::take(&Notebook::current(py)?, &[], Extent::AfterCell, &mut notes)?;
        Listing::new(&survey, &|_| true, |_| true).rows(&mut notes).map(Self)
    }

    /// The holder that gained the most since `before`, if that is a fair part of `growth_bytes`.
    pub fn grown_since(&self, before: &Self, place: Place, growth_bytes: u64) -> Option<HolderRow> {
        let gain = |holder: &HolderRow| {
            let earlier = before.named(place, &holder.name);
            holder.bytes.saturating_sub(earlier.map_or(0, |earlier| earlier.bytes))
        };
        let top = self.at(place).max_by_key(|holder| (gain(holder), holder.bytes))?;
        (gain(top) * 4 >= growth_bytes).then(|| advised(top))
    }

    /// Brings the path to a measured holder up to date, or guesses a holder where none was.
    pub fn explain(&self, growth: &mut GrowingCell, streak: &Streak) {
        let found = if growth.holder_is_measured {
            growth.holder.as_ref().and_then(|name| self.named(streak.place, name))
        } else {
            self.likeliest(streak)
                .or_else(|| self.named(streak.place, &format!("Out[{}]", growth.cell?)))
        };
        if let Some(holder) = found.map(advised) {
            (growth.holder, growth.path, growth.advice) =
                (Some(holder.name), Some(holder.path), holder.advice);
        }
    }

    /// The holder whose size is nearest to what the cell has added. The first run also builds
    /// things, so it counts as one more like the last.
    fn likeliest(&self, streak: &Streak) -> Option<&HolderRow> {
        let added_bytes = streak.rerun_bytes + streak.last_bytes;
        let large_enough =
            self.at(streak.place).filter(|holder| holder.bytes * 2 >= streak.rerun_bytes);
        large_enough.min_by_key(|holder| holder.bytes.abs_diff(added_bytes))
    }

    fn named(&self, place: Place, name: &str) -> Option<&HolderRow> {
        self.at(place).find(|holder| holder.name == name)
    }

    fn at(&self, place: Place) -> impl Iterator<Item = &HolderRow> {
        self.0.iter().filter(move |holder| holder.device == place)
    }
}

fn advised(holder: &HolderRow) -> HolderRow {
    let free = holder.is_reclaimable().then(|| "%vram free gives it back".into());
    HolderRow { advice: holder.advice.clone().or(free), ..holder.clone() }
}
