//! Everything that owns memory, behind one trait. A framework registers itself with
//! `inventory::submit!`, and is asked only once the user has imported it.

automod::dir!(pub "src/frameworks");
pub mod torch;

use itertools::Itertools;
use pyo3::prelude::*;

use crate::error::survivable;
use crate::heap::reflect::imported;
use crate::heap::{Buffer, HolderId, Inspector, Node};
use crate::notebook::Slot;
use crate::place::{Amounts, Place};
use crate::survey::Survey;

/// A framework's own count of what it has taken in one place.
#[derive(Clone, Copy)]
pub struct Usage {
    pub place: Place,
    pub live_bytes: u64,
    pub cached_bytes: u64,
}

/// A framework's running counts in one place. Two readings bound the peak between them.
#[derive(Clone, Copy)]
pub struct Gauge {
    pub usage: Usage,
    /// The most that was live since the user last reset the count.
    pub peak_bytes: Option<u64>,
    /// The sum of all its allocations so far.
    pub ever_allocated_bytes: Option<u64>,
    /// The sum of all that it has taken from the driver so far.
    pub ever_reserved_bytes: Option<u64>,
}

impl From<Usage> for Gauge {
    fn from(usage: Usage) -> Self {
        Self { usage, peak_bytes: None, ever_allocated_bytes: None, ever_reserved_bytes: None }
    }
}

/// Live bytes that belong to the framework itself, and to no object.
pub struct Overhead {
    pub place: Place,
    pub name: &'static str,
    pub bytes: u64,
}

pub type BoxedInspector<'py> = Box<dyn Inspector<'py> + 'py>;

/// No method may import the framework, start it, or create a CUDA context.
pub trait Framework: Sync {
    /// The module whose presence turns it on. The kinds of its objects start with this name.
    fn module(&self) -> &'static str;

    /// How reports call it.
    fn name(&self) -> &'static str {
        self.module()
    }

    fn inspector<'py>(&self, _py: Python<'py>) -> PyResult<Option<BoxedInspector<'py>>> {
        Ok(None)
    }

    fn usage(&self, _py: Python<'_>) -> PyResult<Vec<Usage>> {
        Ok(Vec::new())
    }

    /// Read after every cell, so it must take microseconds.
    fn gauges(&self, py: Python<'_>) -> PyResult<Vec<Gauge>> {
        Ok(self.usage(py)?.into_iter().map(Gauge::from).collect())
    }

    /// Gives cached memory back. Keep what running work may still point at, and say so in `notes`.
    fn trim(&self, _py: Python<'_>, _caution: &Caution, _notes: &mut Notes) -> PyResult<()> {
        Ok(())
    }

    /// An allocator that others draw from is trimmed after them.
    fn is_upstream(&self) -> bool {
        false
    }

    /// Empties native caches that hold objects and cost nothing to refill. Runs before the walk.
    fn forget(&self, _py: Python<'_>) -> PyResult<()> {
        Ok(())
    }

    /// Marks as hidden those holders that are really this framework's caches.
    fn adopt_caches(&self, _survey: &mut Survey<'_>) -> PyResult<()> {
        Ok(())
    }

    /// The references to cut so that garbage which the collector cannot break up is freed.
    fn knots<'py>(&self, _survey: &Survey<'py>) -> PyResult<Vec<Slot<'py>>> {
        Ok(Vec::new())
    }

    /// Whether dropping references may uncover a native holder that a second walk would find.
    fn may_hide_holders(&self, _survey: &Survey<'_>) -> PyResult<bool> {
        Ok(false)
    }

    /// Whether a captured CUDA graph is alive, whose kernels point at fixed addresses.
    fn has_captured_graph(&self, _survey: &Survey<'_>) -> bool {
        false
    }

    fn overhead(&self, _survey: &Survey<'_>) -> PyResult<Vec<Overhead>> {
        Ok(Vec::new())
    }

    /// What would go back to the system if the buffers in `doomed` died and `trim` ran.
    fn forecast(&self, survey: &Survey<'_>, doomed: &dyn Fn(Node) -> bool) -> PyResult<Amounts> {
        let cached = self
            .usage(survey.heap.py())?
            .into_iter()
            .map(|usage| (usage.place, usage.cached_bytes));
        let dying = buffers_of(survey, self.module()).filter(|&(node, _)| doomed(node));
        Ok(cached.chain(dying.map(|(_, buffer)| (buffer.place, buffer.bytes))).collect())
    }

    /// One line on how this holder could do without its memory.
    fn advise(
        &self,
        _survey: &Survey<'_>,
        _holder: HolderId,
        _place: Place,
    ) -> PyResult<Option<String>> {
        Ok(None)
    }
}

pub struct Registration(pub &'static dyn Framework);
inventory::collect!(Registration);

/// What may still use memory that no object owns.
#[derive(Default)]
pub struct Caution {
    pub captured_graph: bool,
    pub busy_thread: bool,
    /// No full walk was made, so either may be true.
    pub unsurveyed: bool,
}

impl Caution {
    pub fn of(survey: &Survey<'_>) -> Self {
        Self {
            captured_graph: active(survey.heap.py())
                .any(|framework| framework.has_captured_graph(survey)),
            busy_thread: survey.has_busy_thread(),
            unsurveyed: false,
        }
    }
}

/// Lines for a report, each once.
#[derive(Default)]
pub struct Notes(Vec<String>);

impl Notes {
    pub fn add(&mut self, note: impl Into<String>) {
        self.0.push(note.into());
    }

    pub fn into_lines(self) -> Vec<String> {
        self.0.into_iter().unique().collect()
    }
}

pub fn active(py: Python<'_>) -> impl Iterator<Item = &'static dyn Framework> {
    let all = inventory::iter::<Registration>().map(|registration| registration.0);
    all.filter(|framework| imported(py, framework.module()).is_some())
        .sorted_by_key(|framework| (framework.is_upstream(), framework.name()))
}

/// Puts one question to every active framework. One that fails costs a note and stops nothing.
pub fn ask<T>(
    py: Python<'_>,
    notes: &mut Notes,
    task: &str,
    mut question: impl FnMut(&'static dyn Framework) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    let mut answers = Vec::new();
    for framework in active(py) {
        match survivable(py, question(framework))? {
            Ok(answer) => answers.push(answer),
            Err(error) => notes.add(format!("{} could not {task}: {error}", framework.name())),
        }
    }
    Ok(answers)
}

/// Every framework's count, with its name.
pub fn usages(py: Python<'_>, notes: &mut Notes) -> PyResult<Vec<(&'static str, Usage)>> {
    let named = |framework: &'static dyn Framework| {
        Ok(framework.usage(py)?.into_iter().map(|usage| (framework.name(), usage)).collect_vec())
    };
    Ok(ask(py, notes, "count its memory", named)?.concat())
}

pub fn buffers_of<'a>(
    survey: &'a Survey<'_>,
    module: &'a str,
) -> impl Iterator<Item = (Node, &'a Buffer)> {
    survey.heap.buffers().filter(move |&(node, _)| {
        survey.heap.kind(node).is_some_and(|kind| kind.starts_with(module))
    })
}
