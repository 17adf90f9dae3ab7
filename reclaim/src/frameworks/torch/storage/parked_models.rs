//! Remembers which GPU a parked model came from. What is made or replaced while it is parked, as by
//! `half()` or an optimizer's step, has no mark of its own, and must go back with the rest.

use itertools::Itertools;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyWeakrefReference};
use rustc_hash::{FxHashMap, FxHashSet};

use super::origin::OriginMark;
use crate::base::Place;
use crate::frameworks::torch::compat::SUBMODULES;
use crate::frameworks::torch::ownership::models::{
    descendants, named_weights, optimizer_entries, parameter_groups, storages, table, weights,
};
use crate::frameworks::torch::{GRAD, MODULE, OPTIMIZER, TENSOR, Torch};
use crate::heap::{Heap, Node};

struct ParkedModel {
    module: Py<PyWeakrefReference>,
    gpu: Place,
    /// The one weight that was parked, if the module did not go as a whole.
    only: Option<String>,
}

static PARKED: Mutex<Vec<ParkedModel>> = Mutex::new(Vec::new());

impl ParkedModel {
    /// `None` if the module is dead, or the walk did not meet it.
    fn weights(&self, heap: &Heap<'_>) -> Option<Vec<Node>> {
        let module = heap.node_of(&self.module.bind(heap.py()).upgrade()?)?;
        Some(match &self.only {
            Some(only) => {
                named_weights(heap, module).filter(|it| it.0 == *only).map(|it| it.1).collect()
            }
            None => all_weights(heap, module),
        })
    }
}

fn all_weights(heap: &Heap<'_>, module: Node) -> Vec<Node> {
    descendants(heap, [module]).into_iter().flat_map(|part| weights(heap, part)).collect()
}

fn buffers(heap: &Heap<'_>, tensor: Node) -> impl Iterator<Item = Node> {
    storages(heap, tensor).into_iter().filter(|&storage| heap.reaches_buffer(storage))
}

/// `parked` are the storages that have just become CPU data, each with its GPU.
pub fn remember(heap: &Heap<'_>, parked: &FxHashMap<Node, Place>) -> PyResult<()> {
    let layers: FxHashSet<Node> =
        heap.all(MODULE).flat_map(|it| table(heap, it, SUBMODULES)).collect();
    let mut pending = heap.all(MODULE).filter(|module| !layers.contains(module)).collect_vec();
    let origins = |tensors: Vec<Node>| {
        let storages = tensors.into_iter().flat_map(|tensor| buffers(heap, tensor));
        storages.map(|storage| parked.get(&storage).copied()).unique().collect_vec()
    };
    let mut seen = FxHashSet::default();
    while let Some(module) = pending.pop() {
        let mark = |gpu, only| {
            let module = PyWeakrefReference::new(heap.object(module))?.unbind();
            PARKED.lock().push(ParkedModel { module, gpu, only });
            PyResult::Ok(())
        };
        match origins(all_weights(heap, module))[..] {
            [] | [None] => {}
            [Some(gpu)] => mark(gpu, None)?,
            _ => {
                for (name, weight) in named_weights(heap, module) {
                    if let [Some(gpu)] = origins(vec![weight])[..] {
                        mark(gpu, Some(name))?;
                    }
                }
                pending.extend(table(heap, module, SUBMODULES).filter(|&layer| seen.insert(layer)));
            }
        }
    }
    Ok(())
}

/// Forgets the models that are dead, or whose weights are all on a GPU again.
pub fn forget_returned(heap: &Heap<'_>, is_on_a_gpu: impl Fn(Node) -> bool) {
    PARKED.lock().retain(|model| match model.weights(heap) {
        Some(weights) => !weights.into_iter().flat_map(|it| buffers(heap, it)).all(&is_on_a_gpu),
        None => model.module.bind(heap.py()).upgrade().is_some(),
    });
}

/// The unmarked CPU storages that belong with something parked, each with its GPU.
pub fn strays(heap: &Heap<'_>) -> PyResult<FxHashMap<Node, Place>> {
    let mut found = FxHashMap::default();
    let claim = |found: &mut FxHashMap<Node, Place>, tensor, gpu| {
        let is_unmarked = |&storage: &Node| {
            heap.buffer(heap.enclosing(storage).unwrap_or(storage))
                .is_some_and(|it| it.place == Place::Host && it.offload.is_none())
        };
        found.extend(buffers(heap, tensor).filter(is_unmarked).map(|storage| (storage, gpu)));
    };
    for model in PARKED.lock().iter() {
        for weight in model.weights(heap).unwrap_or_default() {
            claim(&mut found, weight, model.gpu);
        }
    }

    let gpu_of = |found: &FxHashMap<Node, Place>, parameter| {
        let storage = buffers(heap, parameter).next()?;
        let marked = || {
            heap.buffer(storage)?.offload?;
            Some(OriginMark::of(heap.object(storage))?.get().origin)
        };
        found.get(&storage).copied().or_else(marked).filter(|origin| origin.is_gpu())
    };
    for parameter in heap.all(TENSOR) {
        if let Some(gradient) = heap.linked(parameter, &GRAD)
            && let Some(gpu) = gpu_of(&found, parameter)
        {
            claim(&mut found, gradient, gpu);
        }
    }
    for optimizer in heap.all(OPTIMIZER) {
        let torch = Torch::new(heap.py())?;
        let is_scalar = |tensor| torch.call("dim", (heap.object(tensor),))?.eq(0);
        let counts_on_device =
            parameter_groups(heap.object(optimizer)).iter().any(counts_on_device);
        for (parameter, name, state) in optimizer_entries(heap, optimizer) {
            let Some(gpu) = gpu_of(&found, parameter) else { continue };
            let values = if heap.is(state, TENSOR) { &[state] } else { heap.children(state) };
            for &tensor in values {
                // Torch keeps counters on the CPU, where reading one needs no wait for the GPU.
                if heap.is(tensor, TENSOR)
                    && (counts_on_device
                        || name != "step" && (!is_scalar(tensor)? || is_scalar(parameter)?))
                {
                    claim(&mut found, tensor, gpu);
                }
            }
        }
    }
    Ok(found)
}

fn counts_on_device(group: &Bound<'_, PyDict>) -> bool {
    let is_on = |option| {
        group.get_item(option).ok().flatten().is_some_and(|it| it.extract().unwrap_or(false))
    };
    is_on("fused") || is_on("capturable")
}
