//! Memory cell by cell.

use itertools::Itertools;

use super::page::{Block, Column, Page, Row, Tone, signed_size, size};
use super::text::visible;
use crate::base::Place;

const CHARTED_CELLS: usize = 50;

data! {
    /// One place after one cell: live tensors on a GPU, the process's size on the host.
    pub struct CellMemory {
        pub device: Place,
        pub bytes: u64,
        pub change_bytes: i64,
        pub peak_bytes: Option<u64>,
        /// If not, `peak_bytes` is an upper bound.
        pub peak_is_exact: bool,
    }

    /// A cell that has left more memory in use on each of its last `runs` runs.
    #[pyo3(name = "Growth")]
    pub struct GrowingCell {
        pub cell: Option<u64>,
        pub source: String,
        pub device: Place,
        pub runs: u32,
        pub last_run_bytes: u64,
        /// The variable, or other holder, that grew.
        pub holder: Option<String>,
        pub path: Option<String>,
        pub advice: Option<String>,
        /// Whether the heap was compared before and after a run. If not, `holder` is a guess.
        pub holder_is_measured: bool,
    }

    /// One run of a cell. `source` is its first line of code.
    pub struct Cell {
        pub number: Option<u64>,
        pub source: String,
        pub failed: bool,
        pub devices: Vec<CellMemory>,
        pub growth: Option<GrowingCell>,
    }

    /// The result of `history()`.
    #[derive(Default)]
    pub struct History {
        pub cells: Vec<Cell>,
        pub growing: Vec<GrowingCell>,
        pub notes: Vec<String>,
    }
}
parts!(CellMemory, GrowingCell, Cell);
result!(History);

impl CellMemory {
    fn summary(&self) -> String {
        let bound = if self.peak_is_exact { "" } else { "at most " };
        let peak = self.peak_bytes.map(|bytes| format!(", peak {bound}{}", size(bytes)));
        let change = signed_size(self.change_bytes);
        format!("{} ({change}){}", size(self.bytes), peak.unwrap_or_default())
    }
}

impl GrowingCell {
    fn summary(&self) -> String {
        format!("has grown {} runs in a row ({})", self.runs, self.device)
    }

    fn cause(&self) -> Row {
        let doubt = "a guess: run the cell under %vram watch to be sure";
        let row = match self.path.as_ref().or(self.holder.as_ref()) {
            Some(path) => (Row::new(self.last_run_bytes, path).code().detail(self.advice.as_ref()))
                .detail((!self.holder_is_measured).then_some(doubt)),
            None if self.holder_is_measured => {
                Row::new(self.last_run_bytes, "not in any tensor or array that a path reaches")
            }
            None => Row::new(self.last_run_bytes, "run the cell under %vram watch to see where"),
        };
        row.tone(Tone::Growing)
    }
}

impl Cell {
    pub fn at(&self, place: Place) -> Option<&CellMemory> {
        self.devices.iter().find(|memory| memory.device == place)
    }

    /// What `%vram watch` prints.
    pub fn watch_line(&self) -> String {
        let places = shown(self.devices.iter().map(|memory| memory.device));
        let shown = places.into_iter().filter_map(|place| self.at(place));
        let line = shown
            .map(|memory| format!("{}: {}", memory.device.title(), memory.summary()))
            .join(" | ");
        let Some(growth) = &self.growth else { return line };
        let cause = growth.cause();
        let cause = [cause.label].into_iter().chain(cause.details).join("; ");
        format!("{line}\nThis cell {}: {}", growth.summary(), visible(&cause))
    }

    fn column(&self, place: Place) -> Column {
        let memory = self.at(place);
        let bytes = memory.map_or(0, |memory| memory.bytes);
        let peak =
            memory.filter(|memory| memory.peak_is_exact).and_then(|memory| memory.peak_bytes);
        let summary = memory.map_or(size(0), CellMemory::summary);
        let grows = self.growth.as_ref().is_some_and(|growth| growth.device == place);
        Column {
            tick: self.number.map(|number| number.to_string()).unwrap_or_default(),
            bytes,
            peak_bytes: peak.unwrap_or(bytes),
            caption: format!(
                "{summary}{}: {}",
                if self.failed { ", raised" } else { "" },
                self.source
            ),
            tone: if grows { Tone::Growing } else { Tone::InUse },
        }
    }
}

impl History {
    fn page(&self) -> Page {
        let mut page = Page::default();
        let cells = &self.cells[self.cells.len().saturating_sub(CHARTED_CELLS)..];
        if cells.is_empty() {
            page.heading("No cell has been recorded yet");
        }
        for place in shown(cells.iter().flat_map(|cell| &cell.devices).map(|memory| memory.device))
        {
            page.heading(match place {
                Place::Gpu(_) => {
                    format!("{place}: tensors after each cell, with known peaks shaded")
                }
                _ => "Host RAM: this process after each cell, with known peaks shaded".into(),
            });
            page.blocks.push(Block::Chart(cells.iter().map(|cell| cell.column(place)).collect()));
        }
        for growth in &self.growing {
            let number = growth.cell.map(|number| format!("{number} ")).unwrap_or_default();
            page.heading(format!("Cell {number}{}. Its last run added", growth.summary()));
            page.rows([growth.cause()]);
        }
        page.notes(&self.notes);
        page
    }
}

/// The GPUs among these or, with none, the host.
fn shown(places: impl Iterator<Item = Place>) -> Vec<Place> {
    let (gpus, rest): (Vec<_>, _) = places.sorted().dedup().partition(|place| place.is_gpu());
    if gpus.is_empty() { rest } else { gpus }
}
