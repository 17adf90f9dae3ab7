//! PyTorch.

mod advice;
pub mod allocator;
mod api;
mod compat;
mod compile_caches;
mod ownership;
mod pool;
mod segments;
mod storage;
mod walk;
mod writes;

use api::Torch;
use pyo3::prelude::*;
use storage::{compact, mover, releaser};
use walk::inspect::{MODULE, OPTIMIZER, STORAGE, TENSOR};
use walk::{cycles, deep_graphs, inspect};
pub use writes::is_unwritten_tensor;

use super::{BoxedInspector, Framework, Hazards, Registration};
use crate::base::notes::Notes;
use crate::base::place::{Amounts, Place};
use crate::heap::{Heap, HolderId, Kind, Node};
use crate::notebook::Slot;
use crate::report::Report;
use crate::survey::Survey;
use crate::traits::{Gauge, Mover, Overhead, Releaser, Usage};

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
        pool::usage(py)
    }

    fn gauges(&self, py: Python<'_>) -> PyResult<Vec<Gauge>> {
        pool::gauges(py)
    }

    fn trim(&self, py: Python<'_>, hazards: &Hazards, notes: &mut Notes) -> PyResult<()> {
        pool::trim(py, hazards, notes)
    }

    fn drop_caches(&self, py: Python<'_>) -> PyResult<()> {
        py.import("torch")?.call_method0("clear_autocast_cache").map(drop)
    }

    fn reference_corrections(&self, heap: &Heap<'_>) -> PyResult<Vec<(Node, isize)>> {
        let pack_hooks =
            cycles::pack_hooks(heap).into_iter().map(|hook| (hook, -heap.unseen_references(hook)));
        let (torch, mut corrections) = (Torch::new(heap.py())?, pack_hooks.collect::<Vec<_>>());
        corrections.extend(deep_graphs::corrections(heap));
        if !torch.traits.counts_native_owner {
            // One with a graph is left out, as the owner is then most likely a node that saved it.
            let is_leaf = |tensor| heap.linked(tensor, &inspect::GRAPH).is_none();
            for tensor in
                heap.all(TENSOR).filter(|&tensor| heap.reaches_buffer(tensor) && is_leaf(tensor))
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
        compile_caches::adopt(survey)
    }

    fn break_cycles<'py>(&self, survey: &Survey<'py>) -> PyResult<Vec<Slot<'py>>> {
        cycles::cuts(survey)
    }

    fn may_hide_holders(
        &self,
        survey: &Survey<'_>,
        is_let_go: &dyn Fn(Node) -> bool,
    ) -> PyResult<bool> {
        Ok(compile_caches::has_compiled(survey.heap.py())?
            || cycles::suspects(&survey.heap).any(is_let_go))
    }

    fn has_captured_graph(&self, survey: &Survey<'_>) -> bool {
        survey.heap.all(inspect::CUDA_GRAPH).next().is_some()
    }

    fn may_have_captured(&self, py: Python<'_>) -> bool {
        api::may_have_captured(py)
    }

    fn mover(&self) -> Option<&'static dyn Mover> {
        Some(&mover::StorageMover)
    }

    fn releaser(&self) -> Option<&'static dyn Releaser> {
        Some(&releaser::StorageReleaser)
    }

    fn compaction_gain(&self, py: Python<'_>) -> PyResult<Amounts> {
        compact::gain(py)
    }

    fn compact(&self, survey: &Survey<'_>, report: &mut Report) -> PyResult<()> {
        compact::compact(survey, report)
    }

    fn overhead(&self, survey: &Survey<'_>) -> PyResult<Vec<Overhead>> {
        segments::overhead(survey)
    }

    fn forecast(&self, survey: &Survey<'_>, freed: &dyn Fn(Node) -> bool) -> PyResult<Amounts> {
        segments::forecast(survey, freed)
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
