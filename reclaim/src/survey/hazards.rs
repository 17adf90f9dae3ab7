//! What may still use memory that no object owns.

use pyo3::prelude::*;

use super::{Extent, Survey};
use crate::base::{Notes, Registered, registry};
use crate::notebook::Notebook;

inventory::collect!(Registered<dyn GraphCapture>);

/// A framework that can capture CUDA graphs, whose kernels point at fixed addresses.
pub trait GraphCapture: Sync {
    fn has_captured_graph(&self, survey: &Survey<'_>) -> bool;

    /// Whether it may ever have captured one, which only a walk of the whole heap would find.
    fn may_have_captured(&self, py: Python<'_>) -> bool;

    /// A sentence without its full stop.
    fn how_to_delete(&self) -> &'static str {
        "Delete the graph"
    }
}

#[derive(Clone, Copy)]
pub struct CapturedGraph {
    /// That one is alive, or that one may be.
    pub finding: &'static str,
    pub remedy: &'static str,
}

#[derive(Clone, Copy, Default)]
pub struct Hazards {
    /// Also if one cannot be ruled out.
    pub graph: Option<CapturedGraph>,
    pub busy_thread: bool,
    /// No full walk was made, so either may be there.
    pub unsurveyed: bool,
}

/// Walks the heap, so a step calls it only if it has something to free.
pub type FindHazards<'a> = &'a dyn Fn() -> PyResult<Hazards>;

impl Hazards {
    pub fn find(notebook: &Notebook<'_>) -> PyResult<Self> {
        Ok(Self::of(&Survey::take(notebook, &[], Extent::Everything, &mut Notes::default())?))
    }

    pub fn of(survey: &Survey<'_>) -> Self {
        let py = survey.heap.py();
        let graph = registry::active::<dyn GraphCapture>(py).find_map(|it| {
            let finding = if survey.unseen.contains(&it.provider) && it.may_have_captured(py) {
                "a CUDA graph may be alive"
            } else {
                it.has_captured_graph(survey).then_some("a CUDA graph is alive")?
            };
            Some(CapturedGraph { finding, remedy: it.how_to_delete() })
        });
        Self { graph, busy_thread: survey.has_busy_thread(), unsurveyed: !survey.is_whole }
    }
}
