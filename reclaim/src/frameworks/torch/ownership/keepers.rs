//! Which tensors the user keeps as data, as opposed to holding the model that they belong to.

use std::collections::VecDeque;

use fixedbitset::FixedBitSet;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet, PyTuple};
use rustc_hash::{FxHashMap, FxHashSet};

use super::models::parameter_groups;
use crate::base::Role;
use crate::frameworks::torch::compat::{BUFFERS, PARAMETERS};
use crate::frameworks::torch::{FUNCTION, NODE, OPTIMIZER, TENSOR};
use crate::heap::{Heap, HolderId, Node, cpython, own_attribute};
use crate::notebook::is_installed;
use crate::survey::Survey;

/// What lies between a variable and a tensor. Later ones say less about the user's intent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Route {
    /// Nothing but lists, tuples, sets and dicts.
    Containers,
    /// Some other object, such as a trainer or a closure.
    Object,
    Optimizer,
}

/// What is being released.
pub struct Released<'a> {
    pub targets: &'a [Node],
    /// The variables that are about to be deleted.
    pub variables: &'a [HolderId],
    pub modules: &'a FxHashSet<Node>,
    /// Its own tensors: weights, gradients and optimizer state.
    pub tensors: &'a FxHashSet<Node>,
}

/// Each tensor that stays the user's, with one holder that keeps it.
///
/// Any tensor that is not the target's own is kept, outside an autograd graph. One that is the
/// target's own is kept unless an optimizer is what holds it, or it is a parameter inside an object.
pub fn kept_tensors(survey: &Survey<'_>, released: &Released<'_>) -> FxHashMap<Node, HolderId> {
    let heap = &survey.heap;
    let tables = released.modules.iter().flat_map(|&module| {
        // A compiled wrapper has the model's own tables.
        [PARAMETERS, BUFFERS].map(|name| heap.node_of(&own_attribute(heap.object(module), name)?))
    });
    let inside: FxHashSet<Node> =
        tables.flatten().chain(released.modules.iter().copied()).collect();
    let optimizers = optimizer_parts(heap);
    let parameter = parameter_class(heap.py());
    let furthest_route = |tensor: Node| match released.tensors.contains(&tensor) {
        true if parameter.as_ref().is_some_and(|it| cpython::is_a(heap.object(tensor), it)) => {
            Route::Containers
        }
        true => Route::Object,
        false => Route::Optimizer,
    };

    let mut pending = VecDeque::new();
    for id in survey.ids().filter(|id| !released.variables.contains(id)) {
        let holder = survey.holder(id);
        let is_users = match holder.role {
            // The gate leaves alone all that a busy thread has.
            Role::Variable | Role::Caller | Role::Thread { busy: false } => true,
            Role::Library => !is_installed(heap.py(), &holder.name),
            _ => false,
        };
        // A function's own name for the target is the one that it is releasing.
        let is_named = |node: &Node| holder.role == Role::Caller && released.targets.contains(node);
        let starts = holder.nodes().filter(|node| is_users && !is_named(node));
        pending.extend(starts.map(|node| (node, Route::Containers, id)));
    }

    let mut seen = [(); 3].map(|()| FixedBitSet::with_capacity(heap.len()));
    let mut kept = FxHashMap::default();
    while let Some((node, route, id)) = pending.pop_front() {
        let is_closed = inside.contains(&node) || matches!(heap.kind(node), Some(NODE | FUNCTION));
        if is_closed || seen[route as usize].put(node as usize) {
            continue;
        }
        let onward = if heap.is(node, TENSOR) {
            if route > furthest_route(node) {
                continue;
            }
            kept.entry(node).or_insert(id);
            // Its base and its gradient are part of it.
            Route::Containers
        } else if optimizers.contains(&node) {
            Route::Optimizer
        } else if is_container(heap.object(node)) {
            route
        } else {
            route.max(Route::Object)
        };
        let children = heap.children(node).iter().filter(|&&it| survey.ownership.enters(heap, it));
        pending.extend(children.map(|&child| (child, onward, id)));
    }
    kept
}

/// The optimizers, and their parameter groups, which are often the very dicts that the user made.
fn optimizer_parts(heap: &Heap<'_>) -> FxHashSet<Node> {
    let groups = heap.all(OPTIMIZER).flat_map(|optimizer| parameter_groups(heap.object(optimizer)));
    groups.filter_map(|group| heap.node_of(group.as_any())).chain(heap.all(OPTIMIZER)).collect()
}

fn parameter_class(py: Python<'_>) -> Option<Bound<'_, pyo3::types::PyType>> {
    own_attribute(crate::base::imported(py, "torch.nn")?.as_any(), "Parameter")?.cast_into().ok()
}

fn is_container(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyDict>()
        || object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PySet>()
}
