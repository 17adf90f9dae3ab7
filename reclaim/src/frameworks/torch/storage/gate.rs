//! The one check that stands before any change to a storage.
//!
//! A storage may be changed only if the walk accounts for every reference to it and to its
//! tensors. Anything left over could be holding the address, and would read freed memory.

use std::cell::OnceCell;
use std::ops::Range;

use itertools::Itertools;
use pyo3::intern;
use pyo3::prelude::*;
use vramreclaim_platform::cuda::memory;

use super::data_ptr::{Layout, Owner};
use crate::base::{Offload, Place};
use crate::frameworks::torch::walk::backward_watch;
use crate::frameworks::torch::{BASE, DATA, GRAD, TENSOR, Torch, compat, started_cuda};
use crate::heap::{Backing, Buffer, Heap, Node, Residence, class_name};
use crate::notebook::Target;
use crate::offload::Exclusive;
use crate::survey::{Passed, Survey, ThreadReach};

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Release,
    Move,
}

/// Every tensor on a storage, proven to be all there are. Only the gate makes one.
pub struct Aliases<'py> {
    pub storage: Bound<'py, PyAny>,
    pub tensors: Vec<Node>,
    /// Whether it is a slice of a privately mapped file, whose written pages outlive it.
    pub is_file_slice: bool,
    /// Native references that no edge stands for, and that are accounted for all the same.
    view_functions: usize,
}

pub struct Gate<'a, 'py> {
    pub heap: &'a Heap<'py>,
    pub torch: Torch<'py>,
    operation: Operation,
    passed: Passed,
    threads: ThreadReach<'a>,
    residence: Residence,
    /// Sorted.
    borrowed: OnceCell<Vec<Range<usize>>>,
}

impl<'a, 'py> Gate<'a, 'py> {
    pub fn new(
        survey: &'a Survey<'py>,
        targets: &[Target<'py>],
        operation: Operation,
    ) -> PyResult<Self> {
        Ok(Self {
            heap: &survey.heap,
            torch: Torch::new(survey.heap.py())?,
            operation,
            passed: Passed::new(&survey.heap, targets)?,
            threads: survey.threads_that_may_touch(operation == Operation::Move),
            residence: Residence::now(),
            borrowed: OnceCell::new(),
        })
    }

    /// The storage's tensors, or the reason that it must be left alone.
    pub fn check(&self, node: Node) -> PyResult<Result<Aliases<'py>, String>> {
        let (heap, storage) = (self.heap, self.heap.object(node).clone());
        let Some(buffer) = heap.buffer(node) else {
            return Ok(Err("another array shares its address".into()));
        };
        let (tensors, others): (Vec<Node>, Vec<Node>) =
            heap.parents(node).iter().dedup().partition(|&&parent| {
                heap.is(parent, TENSOR) && heap.linked(parent, &DATA) == Some(node)
            });
        if let Some(&other) = others.first() {
            return Ok(Err(match heap.kind(other) {
                Some(TENSOR) => "it is part of a sparse tensor".into(),
                Some(kind) => format!("a {kind} shares its address"),
                None => format!("a {} holds the storage itself", class_name(heap.object(other))),
            }));
        }
        if let Some(reason) = self.threads.obstacle(node) {
            return Ok(Err(reason));
        }

        let mut aliases = Aliases { storage, tensors, is_file_slice: false, view_functions: 0 };
        for &tensor in &aliases.tensors {
            let is = |flag| self.torch.flag(heap.object(tensor), flag);
            if is("is_nested")? || is("is_quantized")? {
                return Ok(Err("torch cannot rebind a nested or natively quantized tensor".into()));
            }
            aliases.view_functions += usize::from(self.reinterprets(tensor)?);
        }
        let mut obstacle = self.unseen_reference(&aliases)?;
        if obstacle.is_none() && self.operation == Operation::Move {
            obstacle = self.foreign_owner(&mut aliases, buffer)?;
        }
        Ok(obstacle.map_or(Ok(aliases), |reason| Err(reason.into())))
    }

    /// Whether what `check` proved is still so. It neither releases the GIL nor runs bytecode.
    pub fn still_holds(
        &self,
        checked: &[Aliases<'py>],
        exclusive: &Exclusive<'_>,
    ) -> PyResult<bool> {
        let heap = self.heap;
        for aliases in checked {
            if self.unseen_reference(aliases)?.is_some() {
                return Ok(false);
            }
        }
        if !exclusive.has_user_threads() {
            return Ok(true);
        }
        for aliases in checked {
            for &tensor in &aliases.tensors {
                if !self.torch.call("untyped_storage", (heap.object(tensor),))?.is(&aliases.storage)
                {
                    return Ok(false);
                }
            }
        }
        let tensors = checked.iter().flat_map(|aliases| &aliases.tensors).copied().collect_vec();
        // The autograd engine adds to a gradient without taking a reference to it.
        let is_gradient = |&tensor: &Node| {
            heap.parents(tensor).iter().any(|&parent| heap.linked(parent, &GRAD) == Some(tensor))
        };
        let may_accumulate = tensors.iter().any(is_gradient)
            && backward_watch::is_backward_running(&exclusive.threads);
        Ok(!may_accumulate && heap.references_remain(&tensors))
    }

    fn unseen_reference(&self, aliases: &Aliases<'py>) -> PyResult<Option<&'static str>> {
        let (heap, torch) = (self.heap, &self.torch);
        // One of the count is the storage's Python object.
        if torch.storage_use_count(&aliases.storage)? > aliases.tensors.len() + 1 {
            return Ok(Some("native code holds a view of it"));
        }
        let unseen = aliases.tensors.iter().map(|&tensor| torch.unseen_native_owners(heap, tensor));
        if unseen.sum::<PyResult<usize>>()? > aliases.view_functions {
            return Ok(Some(
                "native code holds it, such as a DLPack export, TorchScript or a graph that cannot be read",
            ));
        }
        for &tensor in &aliases.tensors {
            let cause =
                "an object that cannot be inspected holds it, and may have borrowed its address";
            if let Some(reason) =
                self.passed.obstacle(tensor, torch.unseen_python_owners(heap, tensor)?, cause)
            {
                return Ok(Some(reason));
            }
        }
        Ok(None)
    }

    /// Whoever else has the memory would not follow the move.
    fn foreign_owner(
        &self,
        aliases: &mut Aliases<'py>,
        buffer: Buffer,
    ) -> PyResult<Option<&'static str>> {
        const SHARED: &str =
            "it is shared with another library or process, which would not follow the move";
        let (storage, py) = (&aliases.storage, self.heap.py());
        if buffer.offload == Some(Offload::Spilled) {
            return Ok(None);
        }
        if buffer.place != Place::Host {
            let Some(ask) =
                self.torch.native.getattr_opt(intern!(py, compat::HAS_CACHES_DELETER))?
            else {
                return Ok(Some(
                    "this version of torch does not say whether another library shares it",
                ));
            };
            let is_own = ask.call1((storage.getattr(intern!(py, compat::STORAGE_IMPL))?,))?;
            return Ok((!is_own.is_truthy()?).then_some(SHARED));
        }
        if storage.call_method0(intern!(py, "is_shared"))?.is_truthy()? {
            return Ok(Some(SHARED));
        }
        if !buffer.borrowed {
            return Ok(None);
        }
        let layout = Layout::get(&self.torch)?;
        if started_cuda(py)?.is_some()
            && memory::is_registered(buffer.address)
            && layout.is_pinned_by_torch(&self.torch, storage)?
        {
            return Ok(None);
        }
        aliases.is_file_slice = layout.owner(storage)? == Owner::MappedFile
            && self.residence.parts(buffer.range()).all(|part| part.1 == Backing::PrivateFile)
            && !self.overlaps_another(buffer);
        Ok((!aliases.is_file_slice).then_some(
            "its memory is another object's, which would not follow the move; tensor.clone() makes one that can go",
        ))
    }

    fn overlaps_another(&self, buffer: Buffer) -> bool {
        let all = self.borrowed.get_or_init(|| {
            let borrowed = self.heap.buffers().filter(|(_, buffer)| buffer.borrowed);
            borrowed.map(|(_, buffer)| buffer.range()).sorted_by_key(|range| range.start).collect()
        });
        let at = all.partition_point(|range| range.start < buffer.address);
        all[..at].last().is_some_and(|before| before.end > buffer.address)
            || all.get(at + 1).is_some_and(|after| after.start < buffer.range().end)
    }

    /// A view that strides cannot describe, such as `conj()` or `imag`, keeps a function that
    /// undoes it, and that function holds the tensor it was made from.
    fn reinterprets(&self, view: Node) -> PyResult<bool> {
        let (heap, torch) = (self.heap, &self.torch);
        let Some(base) = heap.linked(view, &BASE) else { return Ok(false) };
        let (view, base) = (heap.object(view), heap.object(base));
        let differ =
            |flag| PyResult::Ok(!torch.call(flag, (view,))?.is(torch.call(flag, (base,))?));
        Ok(!torch.get(view, "dtype")?.is(torch.get(base, "dtype")?)
            || differ("is_conj")?
            || differ("is_neg")?)
    }
}
