//! PyTorch.

mod advice;
mod api;
mod caches;
mod compiler;
mod contents;
mod engine;
pub mod gate;
mod home;
mod inspect;
mod knots;
mod lenders;
pub mod lodging;
pub mod models;
mod property;
pub mod rebind;
mod relay;
pub mod relocate;
pub mod segments;

use pyo3::prelude::*;

use super::{BoxedInspector, Caution, Framework, Gauge, Notes, Overhead, Registration, Usage};
use crate::heap::{Heap, HolderId, Kind, Node};
use crate::notebook::Slot;
use crate::place::{Amounts, Place};
use crate::survey::Survey;
pub use api::{Torch, has_ever_captured};
pub use contents::contents;
pub use inspect::{MODULE, OPTIMIZER, STORAGE, TENSOR};
pub use property::property;

struct PyTorch;
inventory::submit!(Registration(&PyTorch));

impl Framework for PyTorch {
    fn module(&self) -> &'static str {
        "torch"
    }

    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<Option<BoxedInspector<'py>>> {
        Ok(Some(Box::new(inspect::Tensors::new(py)?)))
    }

    fn usage(&self, py: Python<'_>) -> PyResult<Vec<Usage>> {
        caches::usage(py)
    }

    fn gauges(&self, py: Python<'_>) -> PyResult<Vec<Gauge>> {
        caches::gauges(py)
    }

    fn trim(&self, py: Python<'_>, caution: &Caution, notes: &mut Notes) -> PyResult<()> {
        caches::trim(py, caution, notes)
    }

    fn forget(&self, py: Python<'_>) -> PyResult<()> {
        py.import("torch")?.call_method0("clear_autocast_cache").map(drop)
    }

    fn reference_corrections(&self, heap: &Heap<'_>) -> PyResult<Vec<(Node, isize)>> {
        let pack_hooks =
            knots::pack_hooks(heap).into_iter().map(|hook| (hook, -heap.unseen_references(hook)));
        let (torch, mut corrections) = (Torch::new(heap.py())?, pack_hooks.collect::<Vec<_>>());
        corrections.extend(relay::corrections(heap));
        if !torch.counts_native_owner()? {
            // One with a graph is left out, as the owner is then most likely a node that saved it.
            let is_leaf = |tensor| heap.linked(tensor, &inspect::GRAPH).is_none();
            for tensor in heap.all(TENSOR).filter(|&tensor| heap.matters(tensor) && is_leaf(tensor))
            {
                corrections.push((
                    tensor,
                    torch.use_count(heap.object(tensor))?.saturating_sub(1) as isize,
                ));
            }
        }
        Ok(corrections)
    }

    fn adopt_caches(&self, survey: &mut Survey<'_>) -> PyResult<()> {
        compiler::adopt(survey)
    }

    fn knots<'py>(&self, survey: &Survey<'py>) -> PyResult<Vec<Slot<'py>>> {
        knots::cuts(survey)
    }

    fn may_hide_holders(
        &self,
        survey: &Survey<'_>,
        is_let_go: &dyn Fn(Node) -> bool,
    ) -> PyResult<bool> {
        Ok(compiler::has_compiled(survey.heap.py())?
            || knots::suspects(&survey.heap).any(is_let_go))
    }

    fn has_captured_graph(&self, survey: &Survey<'_>) -> bool {
        survey.heap.all(inspect::CUDA_GRAPH).next().is_some()
    }

    fn overhead(&self, survey: &Survey<'_>) -> PyResult<Vec<Overhead>> {
        segments::overhead(survey)
    }

    fn forecast(&self, survey: &Survey<'_>, doomed: &dyn Fn(Node) -> bool) -> PyResult<Amounts> {
        segments::forecast(survey, doomed)
    }

    fn advise(
        &self,
        survey: &Survey<'_>,
        holder: HolderId,
        place: Place,
    ) -> PyResult<Option<String>> {
        advice::advise(survey, holder, place)
    }

    fn opaque_kinds(&self) -> &'static [Kind] {
        &[MODULE, TENSOR]
    }

    /// Torch does not say on which devices it has streams and handles.
    fn has_started_on(&self, py: Python<'_>, _gpu: u32) -> PyResult<bool> {
        Ok(api::started_cuda(py)?.is_some())
    }
}
