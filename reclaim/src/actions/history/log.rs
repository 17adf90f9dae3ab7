//! The cells that have run, and which of them grow each time.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::base::{MIB, Place};
use crate::report::{Cell, CellMemory, GrowingCell, HolderRow};

const KEPT_CELLS: usize = 1000;
const SOURCE_CHARS: usize = 60;
/// A first run builds things, and a second may still be filling caches.
const RUNS_OF_A_LEAK: u32 = 3;
/// Beside a GPU, the process's size drifts with the driver's own buffers.
const HOST_NOISE_BYTES: u64 = 64 * MIB;
/// On the host, a rise this many times smaller than the last is the allocator's, not the leak's.
const DRIFT_RATIO: u64 = 8;

/// Which cell a run is of. Its text may have been edited, and some front ends give no ids.
#[derive(Clone, Copy)]
pub struct Identity {
    source: u64,
    id: Option<u64>,
}

impl Identity {
    pub fn new(source: &str, id: Option<&str>) -> Self {
        let hash = |text| FxBuildHasher.hash_one(text);
        Self { source: hash(source), id: id.map(hash) }
    }

    fn matches(self, other: Self) -> bool {
        self.source == other.source || self.id.is_some() && self.id == other.id
    }
}

/// The runs in a row on which a cell has grown in one place.
#[derive(Clone)]
pub struct Streak {
    pub place: Place,
    runs: u32,
    pub last_bytes: u64,
    /// What all the runs but the first have added.
    pub rerun_bytes: u64,
    /// The inner `None` is a search that found nothing.
    measured_holder: Option<Option<HolderRow>>,
    is_just_measured: bool,
}

impl Streak {
    pub fn blame(&mut self, holder: Option<HolderRow>) {
        (self.measured_holder, self.is_just_measured) = (Some(holder), true);
    }
}

pub struct CellRun {
    identity: Identity,
    cell: Cell,
    pub streak: Option<Streak>,
}

impl CellRun {
    pub fn growth(&self) -> Option<GrowingCell> {
        let streak = self.streak.as_ref().filter(|streak| streak.runs >= RUNS_OF_A_LEAK)?;
        let holder = streak.measured_holder.as_ref().and_then(Option::as_ref);
        Some(GrowingCell {
            cell: self.cell.number,
            source: self.cell.source.clone(),
            device: streak.place,
            runs: streak.runs,
            last_run_bytes: streak.last_bytes,
            holder: holder.map(|holder| holder.name.clone()),
            // A path such as `losses[0..2]` is out of date after one more run.
            path: holder.filter(|_| streak.is_just_measured).map(|holder| holder.path.clone()),
            advice: holder.and_then(|holder| holder.advice.clone()),
            holder_is_measured: streak.measured_holder.is_some(),
        })
    }

    pub fn to_cell(&self) -> Cell {
        Cell { growth: self.growth(), ..self.cell.clone() }
    }
}

#[derive(Default)]
pub struct Log(VecDeque<CellRun>);

impl Log {
    /// Whether one more run like the last would make this cell a leak with no known holder.
    pub fn is_suspect(&self, identity: Identity) -> bool {
        self.previous(identity).is_some_and(|run| {
            run.streak.as_ref().is_some_and(|streak| {
                let is_known =
                    streak.measured_holder.is_some() && run.identity.source == identity.source;
                streak.runs + 1 >= RUNS_OF_A_LEAK && !is_known
            })
        })
    }

    /// How `cell` continues the runs before it. It is not recorded until it is pushed.
    pub fn judge(&self, identity: Identity, cell: Cell) -> CellRun {
        let has_gpu = cell.devices.iter().any(|memory| memory.device.is_gpu());
        let streak = |memory: &CellMemory| {
            let place = memory.device;
            let noise = if has_gpu && !place.is_gpu() { HOST_NOISE_BYTES } else { MIB };
            let last_bytes =
                u64::try_from(memory.change_bytes).ok().filter(|&bytes| bytes >= noise)?;
            // What another cell frees between two runs is no leak, so the level must rise too.
            let earlier = self.previous(identity).and_then(|run| {
                let streak = run.streak.as_ref().filter(|streak| streak.place == place)?;
                let is_drift = !place.is_gpu() && last_bytes < streak.last_bytes / DRIFT_RATIO;
                (memory.bytes >= run.cell.at(place)?.bytes + noise && !is_drift)
                    .then_some((run, streak))
            });
            Some(match earlier {
                None => Streak {
                    place,
                    runs: 1,
                    last_bytes,
                    rerun_bytes: 0,
                    measured_holder: None,
                    is_just_measured: false,
                },
                Some((run, streak)) => Streak {
                    place,
                    runs: streak.runs + 1,
                    last_bytes,
                    is_just_measured: false,
                    rerun_bytes: streak.rerun_bytes + last_bytes,
                    measured_holder: (streak.measured_holder.clone())
                        .filter(|_| run.identity.source == identity.source),
                },
            })
        };
        // The longest streak and, among equals, the scarcest place.
        let streak = cell.devices.iter().rev().filter_map(streak).max_by_key(|streak| streak.runs);
        CellRun { identity, cell, streak }
    }

    pub fn push(&mut self, run: CellRun) {
        if self.0.len() == KEPT_CELLS {
            self.0.pop_front();
        }
        self.0.push_back(run);
    }

    pub fn cells(&self) -> Vec<Cell> {
        self.0.iter().map(CellRun::to_cell).collect()
    }

    /// The cells whose latest run still grew.
    pub fn growing(&self) -> Vec<(GrowingCell, Streak)> {
        let is_latest = |run: &&CellRun| {
            self.previous(run.identity).is_some_and(|last| std::ptr::eq(last, *run))
        };
        let latest = self.0.iter().filter(is_latest);
        latest.filter_map(|run| run.growth().zip(run.streak.clone())).collect()
    }

    fn previous(&self, identity: Identity) -> Option<&CellRun> {
        self.0.iter().rev().find(|run| run.identity.matches(identity))
    }
}

/// The first line that is not blank or a comment.
pub fn first_line(source: &str) -> String {
    let mut lines =
        source.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let line = lines.next().unwrap_or_default();
    let is_cut = lines.next().is_some() || line.chars().count() > SOURCE_CHARS;
    line.chars().take(SOURCE_CHARS).chain(is_cut.then_some('…')).collect()
}
