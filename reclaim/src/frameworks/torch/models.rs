//! What a target *is*, as opposed to what it refers to: the storages that `release` may take
//! from under other holders.

use indexmap::IndexMap;
use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::{FxHashMap, FxHashSet};

use super::inspect::{DATA, GRAD, MODULE, OPTIMIZER};
use super::{TENSOR, Torch};
use crate::heap::reflect::own_attribute;
use crate::heap::{Heap, HolderId, Node, raw};
use crate::notebook::Role;
use crate::survey::Survey;

#[derive(Default)]
pub struct Property {
    pub storages: Vec<Node>,
    /// Storages that another model also uses, each with that model.
    pub shared: Vec<(Node, Node)>,
}

/// `leaving` are the variables that are about to be deleted.
pub fn property<'py>(
    survey: &Survey<'py>,
    torch: &Torch<'py>,
    targets: &[Node],
    leaving: &[HolderId],
) -> Property {
    let heap = &survey.heap;
    let models = targets.iter().copied().filter(|&node| heap.is(node, MODULE)).collect_vec();
    let own_modules = descendants(heap, models.iter().copied());
    let weights = own_modules.iter().flat_map(|&module| weights(heap, module));
    let tensors = weights
        .chain(targets.iter().copied().filter(|&node| heap.is(node, TENSOR)))
        .sorted()
        .dedup()
        .collect_vec();
    let in_other_models = other_models(survey, &models, &own_modules, leaving);

    let mut property = Property::default();
    let mut owned: Vec<Node> = Vec::new();
    for tensor in tensors {
        match storages(heap, tensor)
            .into_iter()
            .find_map(|storage| Some((storage, *in_other_models.get(&storage)?)))
        {
            Some(shared) => property.shared.push(shared),
            None => owned.push(tensor),
        }
    }
    // A gradient and an optimizer's state go with their parameter; an optimizer is its state.
    let parameters: FxHashSet<Node> = owned.iter().copied().collect();
    owned.extend(parameters.iter().filter_map(|&tensor| heap.linked(tensor, &GRAD)));
    for optimizer in heap.all(OPTIMIZER) {
        let entries = own_attribute(heap.object(optimizer), "state")
            .and_then(|state| state.cast_into::<PyDict>().ok());
        for (parameter, state) in entries.into_iter().flatten() {
            if targets.contains(&optimizer)
                || heap.node_of(&parameter).is_some_and(|node| parameters.contains(&node))
            {
                owned.extend(values(heap, Some(state)).filter(|&node| heap.is(node, TENSOR)));
            }
        }
    }

    let mut covered: IndexMap<Node, u64> = IndexMap::new();
    for tensor in owned.into_iter().flat_map(|tensor| with_inner(heap, tensor)).sorted().dedup() {
        if let Some(storage) = heap
            .linked(tensor, &DATA)
            .filter(|storage| heap.matters(*storage) && !in_other_models.contains_key(storage))
        {
            *covered.entry(storage).or_default() +=
                torch.element_bytes(heap.object(tensor)).unwrap_or(0);
        }
    }
    // A slice is not the tensor it was cut from.
    let is_whole = |storage: Node, covered: u64| {
        let size = heap.buffer(storage).map_or(0, |buffer| buffer.bytes);
        let aliases = heap.parents(storage).iter().filter(|&&alias| heap.is(alias, TENSOR));
        covered >= size
            || aliases
                .filter_map(|&alias| torch.element_bytes(heap.object(alias)).ok())
                .all(|bytes| bytes <= covered)
    };
    property.storages = covered
        .into_iter()
        .filter(|&(storage, bytes)| is_whole(storage, bytes))
        .map(|entry| entry.0)
        .collect();
    property
}

pub fn optimizers<'py>(heap: &Heap<'py>) -> Vec<Bound<'py, PyAny>> {
    heap.all(OPTIMIZER).map(|node| heap.object(node).clone()).collect()
}

/// The storages of every live module that is not one of `models` in another guise.
fn other_models(
    survey: &Survey<'_>,
    models: &[Node],
    own_modules: &FxHashSet<Node>,
    leaving: &[HolderId],
) -> FxHashMap<Node, Node> {
    let heap = &survey.heap;
    let all_storages = |modules: &FxHashSet<Node>| -> FxHashSet<Node> {
        modules
            .iter()
            .flat_map(|&module| weights(heap, module))
            .flat_map(|tensor| storages(heap, tensor))
            .collect()
    };
    let staying = survey.ids().filter(|id| !leaving.contains(id)).map(|id| survey.holder(id));
    let staying =
        staying.filter(|holder| !matches!(holder.role, Role::Hidden | Role::Garbage)).collect_vec();
    let named: FxHashSet<Node> = staying
        .iter()
        .filter(|holder| holder.role == Role::Variable)
        .flat_map(|holder| holder.nodes())
        .collect();
    let enters = |node| survey.ownership.enters(heap, node) && !models.contains(&node);
    let live = heap.reach(
        staying.iter().flat_map(|holder| holder.nodes()).filter(|node| !models.contains(node)),
        enters,
    );
    let each_model = models
        .iter()
        .map(|&model| (model, descendants(heap, [model])))
        .map(|(model, parts)| (model, all_storages(&parts), parts))
        .collect_vec();

    let mut found = FxHashMap::default();
    // A layer of the target counts as a model only if the user has given it a name.
    for module in heap.all(MODULE).filter(|node| {
        live.contains(*node as usize) && (named.contains(node) || !own_modules.contains(node))
    }) {
        let parts = descendants(heap, [module]);
        let used = all_storages(&parts);
        // A wrapper, as from torch.compile or PEFT, nests with the model and has the same weights.
        let is_same_model = each_model.iter().any(|(model, weights, its_parts)| {
            (parts.contains(model) || its_parts.contains(&module)) && used == *weights
        });
        if !is_same_model {
            for storage in used {
                found.entry(storage).or_insert(module);
            }
        }
    }
    found
}

fn descendants(heap: &Heap<'_>, modules: impl IntoIterator<Item = Node>) -> FxHashSet<Node> {
    let mut pending = modules.into_iter().collect_vec();
    let mut found = FxHashSet::default();
    while let Some(module) = pending.pop() {
        if found.insert(module) {
            pending.extend(values(heap, own_attribute(heap.object(module), "_modules")));
        }
    }
    found
}

fn weights<'a>(heap: &'a Heap<'_>, module: Node) -> impl Iterator<Item = Node> + 'a {
    ["_parameters", "_buffers"]
        .into_iter()
        .flat_map(move |table| values(heap, own_attribute(heap.object(module), table)))
}

/// The tensor, with those inside it if it is a wrapper subclass, which has no memory of its own.
fn with_inner(heap: &Heap<'_>, tensor: Node) -> Vec<Node> {
    let mut found = vec![tensor];
    let mut next = 0;
    while let Some(&outer) = found.get(next) {
        next += 1;
        if heap.linked(outer, &DATA).is_some_and(|storage| !heap.matters(storage)) {
            let inner = values(heap, raw::instance_dict(heap.object(outer)).map(Bound::into_any));
            found.extend(
                inner.filter(|node| heap.is(*node, TENSOR) && !found.contains(node)).collect_vec(),
            );
        }
    }
    found
}

fn storages(heap: &Heap<'_>, tensor: Node) -> Vec<Node> {
    with_inner(heap, tensor).into_iter().filter_map(|tensor| heap.linked(tensor, &DATA)).collect()
}

fn values<'a, 'py>(
    heap: &'a Heap<'py>,
    dict: Option<Bound<'py, PyAny>>,
) -> impl Iterator<Item = Node> + 'a {
    let entries = dict.and_then(|dict| dict.cast_into::<PyDict>().ok()).into_iter().flatten();
    entries.filter_map(|(_, value)| heap.node_of(&value))
}
