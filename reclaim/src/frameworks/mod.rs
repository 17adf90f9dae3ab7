//! Everything that owns memory, behind one trait. A framework registers itself with
//! `inventory::submit!`, and is asked only once the user has imported it.

// Compiled with the tests, so that the example in the docs stays true.
#[cfg(test)]
#[path = "../../../examples/acme.rs"]
mod acme;
mod arrow;
pub mod cupy;
mod jax;
mod keras;
mod numba;
mod numpy;
mod pandas;
pub mod python;
mod tensorflow;
pub mod torch;

use itertools::Itertools;
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

use crate::base::error::split_fatal;
use crate::base::notes::Notes;
use crate::base::place::{Amounts, Place};
use crate::heap::reflect::imported;
use crate::heap::{Buffer, Heap, HolderId, Inspector, Kind, Node};
use crate::notebook::{Notebook, Slot};
use crate::report::Report;
use crate::survey::{Holder, Survey};
use crate::traits::{Gauge, GrowthSettings, Mover, Overhead, Releaser, Usage};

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
    fn trim(&self, _py: Python<'_>, _caution: &Hazards, _notes: &mut Notes) -> PyResult<()> {
        Ok(())
    }

    /// An allocator that others draw from is trimmed after them.
    fn is_upstream(&self) -> bool {
        false
    }

    /// Empties native caches that hold objects and cost nothing to refill. Runs before the walk.
    fn drop_caches(&self, _py: Python<'_>) -> PyResult<()> {
        Ok(())
    }

    /// Hidden holders for single entries of its modules' tables. What an entry keeps is then the
    /// entry's, and no longer the module's.
    fn caches<'py>(&self, _heap: &Heap<'py>) -> PyResult<Vec<Holder<'py>>> {
        Ok(Vec::new())
    }

    /// Where Python's count misleads about holders outside the graph, what to add to it.
    fn reference_corrections(&self, _heap: &Heap<'_>) -> PyResult<Vec<(Node, isize)>> {
        Ok(Vec::new())
    }

    /// Marks as hidden those holders that are really this framework's caches.
    fn adopt_caches(&self, _survey: &mut Survey<'_>) -> PyResult<()> {
        Ok(())
    }

    /// The references to cut so that garbage which the collector cannot break up is freed.
    fn break_cycles<'py>(&self, _survey: &Survey<'py>) -> PyResult<Vec<Slot<'py>>> {
        Ok(Vec::new())
    }

    /// Whether dropping references may uncover a native holder that a second walk would find.
    fn may_hide_holders(
        &self,
        _survey: &Survey<'_>,
        _is_let_go: &dyn Fn(Node) -> bool,
    ) -> PyResult<bool> {
        Ok(false)
    }

    /// Whether a captured CUDA graph is alive, whose kernels point at fixed addresses.
    fn has_captured_graph(&self, _survey: &Survey<'_>) -> bool {
        false
    }

    /// Whether it may ever have captured one, which only a walk of the whole heap would find.
    fn may_have_captured(&self, _py: Python<'_>) -> bool {
        false
    }

    fn mover(&self) -> Option<&'static dyn Mover> {
        None
    }

    fn releaser(&self) -> Option<&'static dyn Releaser> {
        None
    }

    /// The most that `compact` could give back on each GPU.
    fn compaction_gain(&self, _py: Python<'_>) -> PyResult<Amounts> {
        Ok(Amounts::default())
    }

    /// Moves small buffers out of the large cached segments that they pin.
    fn compact(&self, _survey: &Survey<'_>, _report: &mut Report) -> PyResult<()> {
        Ok(())
    }

    fn overhead(&self, _survey: &Survey<'_>) -> PyResult<Vec<Overhead>> {
        Ok(Vec::new())
    }

    /// What would go back to the system if the buffers in `freed` died and `trim` ran.
    fn forecast(&self, survey: &Survey<'_>, freed: &dyn Fn(Node) -> bool) -> PyResult<Amounts> {
        let cached = self
            .usage(survey.heap.py())?
            .into_iter()
            .map(|usage| (usage.place, usage.cached_bytes));
        let dying = buffers_of(survey, self.module()).filter(|&(node, _)| freed(node));
        let never_returns_memory = self.never_returns_memory(survey.heap.py())?;
        let returned = cached.chain(dying.flat_map(|(_, buffer)| buffer.amounts()));
        Ok(returned.filter(|(place, _)| !(never_returns_memory && place.is_gpu())).collect())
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

    /// The kinds whose insides tell the user nothing, such as a model's layers.
    fn opaque_kinds(&self) -> &'static [Kind] {
        &[]
    }

    /// Whether it has started on a GPU with an allocator that never gives memory back.
    fn never_returns_memory(&self, _py: Python<'_>) -> PyResult<bool> {
        Ok(false)
    }

    /// Whether it may have memory, streams or kernels in this GPU's context.
    fn has_started_on(&self, _py: Python<'_>, _gpu: u32) -> PyResult<bool> {
        Ok(false)
    }

    /// Whether `close_context()` may take the GPU from it, there being no other way to get it back.
    fn may_lose_context(&self) -> bool {
        false
    }

    /// The settings that stop it from taking a whole GPU. Asked even before it is imported.
    fn growth(&self, _py: Python<'_>) -> PyResult<Option<GrowthSettings>> {
        Ok(None)
    }
}

pub struct Registration(pub &'static dyn Framework);
inventory::collect!(Registration);

/// What may still use memory that no object owns.
#[derive(Default)]
pub struct Hazards {
    /// Also if one cannot be ruled out.
    pub captured_graph: bool,
    /// A framework that may have a graph could not be inspected.
    pub is_blind: bool,
    pub busy_thread: bool,
    /// No full walk was made, so either may be true.
    pub unsurveyed: bool,
}

impl Hazards {
    /// Walks the heap to find out.
    pub fn now(py: Python<'_>) -> PyResult<Self> {
        Ok(Self::of(&Survey::take(&Notebook::current(py)?, &[], &mut Notes::default())?))
    }

    pub fn of(survey: &Survey<'_>) -> Self {
        let py = survey.heap.py();
        let is_blind = active(py).any(|framework| {
            survey.unseen_frameworks.contains(&framework.module())
                && framework.may_have_captured(py)
        });
        Self {
            captured_graph: is_blind
                || active(py).any(|framework| framework.has_captured_graph(survey)),
            is_blind,
            busy_thread: survey.has_busy_thread(),
            unsurveyed: !survey.is_whole,
        }
    }

    /// What to say of a captured graph, if there may be one.
    pub fn graph(&self) -> Option<&'static str> {
        let text =
            if self.is_blind { "a CUDA graph may be alive" } else { "a CUDA graph is alive" };
        self.captured_graph.then_some(text)
    }
}

pub fn all() -> impl Iterator<Item = &'static dyn Framework> {
    let all = inventory::iter::<Registration>().map(|registration| registration.0);
    all.sorted_by_key(|framework| (framework.is_upstream(), framework.name()))
}

pub fn active(py: Python<'_>) -> impl Iterator<Item = &'static dyn Framework> {
    all().filter(move |framework| imported(py, framework.module()).is_some())
}

pub fn opaque_kinds() -> Vec<Kind> {
    all().flat_map(|framework| framework.opaque_kinds()).copied().collect()
}

/// A module that importing the framework should have loaded. Nothing is imported here.
pub fn loaded<'py>(py: Python<'py>, module: &str) -> PyResult<Bound<'py, PyModule>> {
    imported(py, module).ok_or_else(|| PyImportError::new_err(format!("{module} is not loaded")))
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
        match split_fatal(py, question(framework))? {
            Ok(answer) => answers.push(answer),
            Err(error) => notes.add_failure(framework.name(), task, &error),
        }
    }
    Ok(answers)
}

pub fn buffers_of<'a>(
    survey: &'a Survey<'_>,
    module: &'a str,
) -> impl Iterator<Item = (Node, Buffer)> {
    survey.heap.buffers().filter(move |&(node, _)| {
        survey.heap.kind(node).is_some_and(|kind| kind.starts_with(module))
    })
}
