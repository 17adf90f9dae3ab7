//! How modules and optimizers are put together, and which models share weights.

use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::base::Role;
use crate::frameworks::torch::compat::{BUFFERS, PARAMETERS, SUBMODULES};
use crate::frameworks::torch::{DATA, MODULE, OPTIMIZER, TENSOR};
use crate::heap::{Heap, HolderId, Node, cpython, own_attribute, text};
use crate::survey::{Holder, Survey};

/// The holders that remain once the `leaving` variables and the hidden references are gone.
pub fn staying<'a, 'py>(
    survey: &'a Survey<'py>,
    leaving: &'a [HolderId],
) -> impl Iterator<Item = &'a Holder<'py>> {
    let others = survey.ids().filter(|id| !leaving.contains(id)).map(|id| survey.holder(id));
    others.filter(|holder| !matches!(holder.role, Role::Hidden | Role::Garbage))
}

/// The storages of every live model but `models`, each with one model that uses it.
pub fn other_models(
    survey: &Survey<'_>,
    models: &FxHashSet<Node>,
    leaving: &[HolderId],
) -> FxHashMap<Node, Node> {
    let heap = &survey.heap;
    let variables = staying(survey, leaving).filter(|holder| holder.role == Role::Variable);
    let named: FxHashSet<Node> = variables.flat_map(Holder::nodes).collect();
    let starts =
        staying(survey, leaving).flat_map(Holder::nodes).filter(|node| !models.contains(node));
    let live =
        heap.reach(starts, |node| survey.ownership.enters(heap, node) && !models.contains(&node));
    let live = heap.all(MODULE).filter(|&node| live.contains(node as usize)).collect_vec();
    let mut found = FxHashMap::default();
    if live.is_empty() {
        return found;
    }

    let all_storages = |modules: &FxHashSet<Node>| -> FxHashSet<Node> {
        let tensors = modules.iter().flat_map(|&module| weights(heap, module));
        tensors.flat_map(|tensor| storages(heap, tensor)).collect()
    };
    let layers = descendants(heap, models.iter().flat_map(|&model| table(heap, model, SUBMODULES)));
    let ours = all_storages(&layers.union(models).copied().collect());
    // A layer of the target counts as a model only if the user has given it a name.
    for module in live.into_iter().filter(|node| named.contains(node) || !layers.contains(node)) {
        let parts = descendants(heap, [module]);
        let used = all_storages(&parts);
        // A wrapper, as from torch.compile or PEFT, holds a whole model and adds no weights.
        let wraps = parts.iter().any(|part| models.contains(part) && !layers.contains(part));
        if !(wraps && used.is_subset(&ours)) {
            for storage in used {
                found.entry(storage).or_insert(module);
            }
        }
    }
    found
}

/// What to call a model that another shares weights with.
pub fn owner<'a>(survey: &'a Survey<'_>, model: Node, named: &[HolderId]) -> &'a str {
    let others = survey.ownership.holders(model).into_iter().filter(|id| !named.contains(id));
    let others = others.map(|id| survey.holder(id));
    let owner = others
        .filter(|holder| holder.role != Role::Hidden)
        .min_by_key(|holder| !holder.nodes().contains(&model));
    owner.map_or("another model", |holder| &holder.name)
}

/// The state entries of each optimizer that is `whole`, and of each parameter that is `chosen`.
pub fn optimizer_state(
    heap: &Heap<'_>,
    whole: impl Fn(Node) -> bool,
    chosen: impl Fn(Node) -> bool,
) -> Vec<Node> {
    let state = |optimizer| {
        let entries = optimizer_entries(heap, optimizer).into_iter();
        entries.filter(|it| whole(optimizer) || chosen(it.0)).map(|it| it.2).collect_vec()
    };
    heap.all(OPTIMIZER).flat_map(state).collect()
}

/// Each value in an optimizer's state, after its parameter and its name.
pub fn optimizer_entries(heap: &Heap<'_>, optimizer: Node) -> Vec<(Node, String, Node)> {
    let mut found = Vec::new();
    for (parameter, state) in entries(own_attribute(heap.object(optimizer), "state")) {
        // One that the walk did not number belongs to nothing else, and stands for itself.
        let parameter = heap.node_of(&parameter).unwrap_or(optimizer);
        found.extend(named_values(heap, Some(state)).map(|(name, value)| (parameter, name, value)));
    }
    found
}

pub fn parameter_groups<'py>(optimizer: &Bound<'py, PyAny>) -> Vec<Bound<'py, PyDict>> {
    let groups =
        own_attribute(optimizer, "param_groups").and_then(|it| it.cast_into::<PyList>().ok());
    groups.into_iter().flatten().filter_map(|group| group.cast_into().ok()).collect()
}

pub fn descendants(heap: &Heap<'_>, modules: impl IntoIterator<Item = Node>) -> FxHashSet<Node> {
    let mut pending = modules.into_iter().collect_vec();
    let mut found = FxHashSet::default();
    while let Some(module) = pending.pop() {
        if found.insert(module) {
            pending.extend(table(heap, module, SUBMODULES));
        }
    }
    found
}

/// The values of one of a module's dicts, such as `_parameters`.
pub fn table(heap: &Heap<'_>, module: Node, name: &str) -> std::vec::IntoIter<Node> {
    values(heap, own_attribute(heap.object(module), name))
}

pub fn weights(heap: &Heap<'_>, module: Node) -> impl Iterator<Item = Node> {
    table(heap, module, PARAMETERS).chain(table(heap, module, BUFFERS))
}

pub fn named_weights(heap: &Heap<'_>, module: Node) -> impl Iterator<Item = (String, Node)> {
    [PARAMETERS, BUFFERS]
        .into_iter()
        .flat_map(move |name| named_values(heap, own_attribute(heap.object(module), name)))
}

/// A wrapper subclass has a storage with no memory.
pub fn is_wrapper(heap: &Heap<'_>, tensor: Node) -> bool {
    heap.linked(tensor, &DATA).is_some_and(|storage| !heap.reaches_buffer(storage))
}

/// The tensor, with those inside it if it is a wrapper subclass.
pub fn with_inner(heap: &Heap<'_>, tensor: Node) -> Vec<Node> {
    let mut found = vec![tensor];
    let mut next = 0;
    while let Some(&outer) = found.get(next) {
        next += 1;
        if is_wrapper(heap, outer) {
            let inner =
                values(heap, cpython::instance_dict(heap.object(outer)).map(Bound::into_any));
            found.extend(
                inner.filter(|node| heap.is(*node, TENSOR) && !found.contains(node)).collect_vec(),
            );
        }
    }
    found
}

pub fn storages(heap: &Heap<'_>, tensor: Node) -> Vec<Node> {
    with_inner(heap, tensor).into_iter().filter_map(|tensor| heap.linked(tensor, &DATA)).collect()
}

fn values<'py>(heap: &Heap<'py>, dict: Option<Bound<'py, PyAny>>) -> std::vec::IntoIter<Node> {
    entries(dict).filter_map(|(_, value)| heap.node_of(&value)).collect_vec().into_iter()
}

fn named_values<'py>(
    heap: &Heap<'py>,
    dict: Option<Bound<'py, PyAny>>,
) -> impl Iterator<Item = (String, Node)> {
    entries(dict)
        .filter_map(|(name, value)| Some((text(&name).unwrap_or_default(), heap.node_of(&value)?)))
}

fn entries<'py>(
    dict: Option<Bound<'py, PyAny>>,
) -> impl Iterator<Item = (Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    dict.and_then(|dict| dict.cast_into::<PyDict>().ok()).into_iter().flatten()
}
