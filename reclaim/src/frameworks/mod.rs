//! Everything that owns memory, behind one trait. A framework registers itself with
//! `inventory::submit!`, and is asked only once the user has imported it.

automod::dir!(pub "src/frameworks");
pub mod torch;

use itertools::Itertools;
use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

use crate::error::survivable;
use crate::gpu;
use crate::heap::reflect::imported;
use crate::heap::{Buffer, Heap, HolderId, Inspector, Kind, Node};
use crate::notebook::{Notebook, Slot};
use crate::place::{Amounts, Place};
use crate::survey::{Holder, Survey};

/// A framework's own count of what it has taken in one place.
#[derive(Clone, Copy)]
pub struct Usage {
    pub place: Place,
    pub live_bytes: u64,
    pub cached_bytes: u64,
}

impl Usage {
    /// Shares out a cache that spans a GPU and the host. The totals are exact, and live bytes are
    /// taken to fill the VRAM first, as they arrive.
    pub fn vram_first(live: u64, gpu: u32, in_vram: u64, on_host: u64) -> Vec<Self> {
        let places = [
            (Place::Gpu(gpu), in_vram, live),
            (Place::Host, on_host, live.saturating_sub(in_vram)),
        ];
        let usage = |(place, all, live): (Place, u64, u64)| {
            (all > 0).then(|| Self {
                place,
                live_bytes: live.min(all),
                cached_bytes: all.saturating_sub(live),
            })
        };
        places.into_iter().filter_map(usage).collect()
    }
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

    /// Hidden holders for single entries of its modules' tables. What an entry keeps is then the
    /// entry's, and no longer the module's.
    fn caches<'py>(&self, _heap: &Heap<'py>) -> PyResult<Vec<Holder<'py>>> {
        Ok(Vec::new())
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
        let hoards = self.hoards(survey.heap.py())?;
        let freed = cached.chain(dying.map(|(_, buffer)| (buffer.place, buffer.bytes)));
        Ok(freed.filter(|(place, _)| !(hoards && place.is_gpu())).collect())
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
    fn hoards(&self, _py: Python<'_>) -> PyResult<bool> {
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

/// An environment variable and its value.
pub type Setting = (&'static str, &'static str);

/// What a framework reads once, as it starts on a GPU.
pub struct GrowthSettings {
    /// Makes it take memory as it needs it.
    pub on_demand: Setting,
    /// Makes it draw from the driver's default pool, which can be trimmed from outside.
    pub pooled: Setting,
    /// How the user has sized its memory, if they have. The pool would not keep to it.
    pub limit: Option<&'static str>,
}

impl GrowthSettings {
    /// The setting by which the user has asked for a fixed share of the GPU.
    pub fn users_choice(&self) -> Option<String> {
        let (variable, ours) = self.on_demand;
        let is_on = |value: &str| !["false", "0"].contains(&value.to_lowercase().as_str());
        let value = std::env::var(variable).ok().filter(|value| !value.is_empty());
        let opposite = value.filter(|value| is_on(value) != is_on(ours));
        opposite.map(|value| format!("{variable}={value}")).or(self.limit.map(str::to_owned))
    }

    /// Whether `allow_growth()` would have put the framework on the pool, had it come first.
    fn would_have_helped(&self) -> bool {
        let is_unset = std::env::var_os(self.pooled.0).is_none();
        is_unset && self.users_choice().is_none() && !gpu::lacks_pools()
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
    /// Walks the heap to find out.
    pub fn now(py: Python<'_>) -> PyResult<Self> {
        Ok(Self::of(&Survey::take(&Notebook::current(py)?, &[], &mut Notes::default())?))
    }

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

    /// A broken framework fails at every step, and the first failure says it all.
    pub fn add_failure(&mut self, framework: &str, task: &str, error: &PyErr) {
        let opening = format!("{framework} could not ");
        if !self.0.iter().any(|note| note.starts_with(&opening)) {
            self.add(format!("{opening}{task}: {error}"));
        }
    }

    pub fn into_lines(self) -> Vec<String> {
        self.0.into_iter().unique().collect()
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
        match survivable(py, question(framework))? {
            Ok(answer) => answers.push(answer),
            Err(error) => notes.add_failure(framework.name(), task, &error),
        }
    }
    Ok(answers)
}

/// The names of the frameworks that will not give their GPU memory back. Each gets a note.
pub fn hoarders(py: Python<'_>, notes: &mut Notes) -> PyResult<Vec<&'static str>> {
    let explain = |framework: &'static dyn Framework| {
        if !framework.hoards(py)? {
            return Ok(None);
        }
        let name = framework.name();
        let mut note =
            format!("{name} has started with an allocator that keeps the GPU memory it takes");
        if framework.growth(py)?.is_some_and(|settings| settings.would_have_helped()) {
            note += ". Next time, run %load_ext vramreclaim or reclaim.allow_growth() first";
        }
        if framework.may_lose_context() {
            note += ". If you are done with it, %vram close takes the memory back";
        }
        Ok(Some((name, note)))
    };
    let found = ask(py, notes, "name its allocator", explain)?.into_iter().flatten();
    let (names, lines): (Vec<_>, Vec<_>) = found.unzip();
    lines.into_iter().for_each(|line| notes.add(line));
    Ok(names)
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
