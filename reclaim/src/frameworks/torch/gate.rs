//! The one check that stands before any change to a storage.
//!
//! A storage may be changed only if the walk accounts for every reference to it and to its
//! tensors. Anything left over could be holding the address, and would read freed memory.

use std::cell::OnceCell;

use itertools::Itertools;
use pyo3::intern;
use pyo3::prelude::*;

use super::inspect::{BASE, DATA};
use super::lenders::Lenders;
use super::{TENSOR, Torch};
use crate::heap::Node;
use crate::heap::reflect::class_name;
use crate::notebook::Target;
use crate::survey::{Survey, ThreadReach};

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Release,
    Move,
}

/// Every tensor on a storage, proven to be all there are. Only the gate makes one.
pub struct Aliases<'py> {
    pub storage: Bound<'py, PyAny>,
    pub tensors: Vec<Bound<'py, PyAny>>,
    _checked: (),
}

pub struct Gate<'a, 'py> {
    survey: &'a Survey<'py>,
    torch: &'a Torch<'py>,
    change: Change,
    /// The caller's stack holds these, in a way that cannot be counted.
    passed: Vec<Node>,
    threads: ThreadReach<'a>,
    lenders: OnceCell<Lenders>,
}

impl<'a, 'py> Gate<'a, 'py> {
    pub fn new(
        survey: &'a Survey<'py>,
        torch: &'a Torch<'py>,
        targets: &[Target<'py>],
        change: Change,
    ) -> Self {
        let threads = survey.threads_that_may_touch(change == Change::Move);
        let passed = targets
            .iter()
            .filter(|target| target.passed_itself)
            .filter_map(|target| survey.heap.node_of(&target.object));
        Self { survey, torch, change, passed: passed.collect(), threads, lenders: OnceCell::new() }
    }

    /// The storage's tensors, or the reason that it must be left alone.
    pub fn check(&self, storage: Node) -> PyResult<Result<Aliases<'py>, String>> {
        let heap = &self.survey.heap;
        let (tensors, others): (Vec<Node>, Vec<Node>) =
            heap.parents(storage).iter().dedup().partition(|&&parent| {
                heap.is(parent, TENSOR) && heap.linked(parent, &DATA) == Some(storage)
            });
        if let Some(reason) =
            self.storage_obstacle(storage, tensors.len(), others.first().copied())?
        {
            return Ok(Err(reason));
        }
        if self.has_native_owner(&tensors)? {
            return Ok(Err("native code holds it, such as a DLPack export, TorchScript or a graph that cannot be read".into()));
        }
        for &tensor in &tensors {
            if let Some(reason) = self.tensor_obstacle(tensor)? {
                return Ok(Err(reason.into()));
            }
        }
        let tensors = tensors.into_iter().map(|tensor| heap.object(tensor).clone()).collect();
        Ok(Ok(Aliases { storage: heap.object(storage).clone(), tensors, _checked: () }))
    }

    fn storage_obstacle(
        &self,
        node: Node,
        tensors: usize,
        other_parent: Option<Node>,
    ) -> PyResult<Option<String>> {
        let (heap, storage) = (&self.survey.heap, self.survey.heap.object(node));
        let Some(buffer) = heap.buffer(node) else {
            return Ok(Some("another array shares its address".into()));
        };
        if let Some(parent) = other_parent {
            return Ok(Some(match heap.kind(parent) {
                Some(TENSOR) => "it is part of a sparse tensor".into(),
                Some(kind) => format!("a {kind} shares its address"),
                None => format!("a {} holds the storage itself", class_name(heap.object(parent))),
            }));
        }
        if let Some(reason) = self.threads.obstacle(node) {
            return Ok(Some(reason));
        }
        let py = storage.py();
        let handle = storage.getattr(intern!(py, "_cdata"))?;
        // One of the count is the storage's Python object.
        if self
            .torch
            .native
            .call_method1(intern!(py, "_storage_Use_Count"), (&handle,))?
            .extract::<usize>()?
            > tensors + 1
        {
            return Ok(Some("native code holds a view of it".into()));
        }
        if buffer.away.is_some() || self.change != Change::Move {
            return Ok(None);
        }
        let lenders = buffer.borrowed.then(|| self.lenders.get_or_init(|| Lenders::of(heap)));
        if let Some(class) = lenders.and_then(|lenders| lenders.class_at(heap, buffer.address)) {
            return Ok(Some(format!(
                "it lies in a {class}, which would not follow the move; tensor.clone() makes one that can go"
            )));
        }
        let is_foreign = match buffer.place.is_gpu() {
            true => !self
                .torch
                .native
                .call_method1(intern!(py, "_has_Standard_Deleter"), (handle,))?
                .is_truthy()?,
            false => storage.call_method0("is_shared")?.is_truthy()?,
        };
        Ok(is_foreign.then(|| {
            "it is shared with another library or process, which would not follow the move".into()
        }))
    }

    fn has_native_owner(&self, tensors: &[Node]) -> PyResult<bool> {
        let unseen = tensors
            .iter()
            .map(|&tensor| self.torch.unseen_native_owners(&self.survey.heap, tensor));
        let unseen: usize = unseen.sum::<PyResult<_>>()?;
        Ok(unseen > 0
            && unseen
                > tensors
                    .iter()
                    .map(|&view| self.reinterprets(view).map(usize::from))
                    .sum::<PyResult<_>>()?)
    }

    /// A view that strides cannot describe, such as `conj()` or `imag`, keeps a function that
    /// undoes it, and that function holds the tensor it was made from.
    fn reinterprets(&self, view: Node) -> PyResult<bool> {
        let (heap, torch) = (&self.survey.heap, self.torch);
        let Some(base) = heap.linked(view, &BASE) else { return Ok(false) };
        let (view, base) = (heap.object(view), heap.object(base));
        let differ =
            |flag| PyResult::Ok(!torch.call(flag, (view,))?.is(torch.call(flag, (base,))?));
        Ok(!torch.get(view, "dtype")?.is(torch.get(base, "dtype")?)
            || differ("is_conj")?
            || differ("is_neg")?)
    }

    fn tensor_obstacle(&self, node: Node) -> PyResult<Option<&'static str>> {
        let (heap, torch) = (&self.survey.heap, self.torch);
        Ok(
            if torch.flag(heap.object(node), "is_nested")?
                || torch.flag(heap.object(node), "is_quantized")?
            {
                Some("torch cannot rebind a nested or natively quantized tensor")
            } else if !self.passed.contains(&node) && torch.has_unseen_python_owner(heap, node)? {
                Some(
                    "an object that cannot be inspected holds it, and may have borrowed its address",
                )
            } else {
                None
            },
        )
    }
}
