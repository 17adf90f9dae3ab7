//! What a target *is*, as opposed to what it refers to: the storages that `release` may take
//! from under other holders.

use std::cell::LazyCell;

use indexmap::IndexMap;
use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};
use rustc_hash::{FxHashMap, FxHashSet};

use super::inspect::{DATA, FUNCTION, GRAD, MODULE, NODE, OPTIMIZER};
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
    owned.extend(
        optimizer_state(
            heap,
            |optimizer| targets.contains(&optimizer),
            |tensor| parameters.contains(&tensor),
        )
        .into_iter()
        .filter(|&node| heap.is(node, TENSOR)),
    );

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

/// The buffers that a move takes: all that the targets contain, and whatever only they hold.
/// An optimizer does not contain its parameters, nor a tensor its autograd graph.
pub fn contents(
    survey: &Survey<'_>,
    targets: &[Node],
    named: &[HolderId],
    spares_other_models: bool,
) -> Property {
    let heap = &survey.heap;
    // What a class holds belongs to all its instances.
    let is_inside =
        |node| survey.ownership.enters(heap, node) && !heap.object(node).is_instance_of::<PyType>();
    let is_contained =
        |node| is_inside(node) && !matches!(heap.kind(node), Some(NODE | FUNCTION | OPTIMIZER));
    let starts = || targets.iter().copied().filter(|&node| !heap.is_boundary(node));
    let containers = || starts().filter(|&node| !heap.is(node, OPTIMIZER));
    let (reached, contained) =
        (heap.reach(starts(), is_inside), heap.reach(containers(), is_contained));

    let models = heap.all(MODULE).filter(|&node| contained.contains(node as usize)).collect_vec();
    let in_other_models = match spares_other_models && !models.is_empty() {
        true => other_models(survey, &models, &models.iter().copied().collect(), named),
        false => FxHashMap::default(),
    };
    let shared = in_other_models
        .iter()
        .map(|(&storage, &model)| (storage, model))
        .filter(|shared| contained.contains(shared.0 as usize));

    // A shared parameter keeps its gradient and its optimizer state with it.
    let is_ours = |node| {
        is_contained(node)
            && heap
                .linked(node, &DATA)
                .is_none_or(|storage| !in_other_models.contains_key(&storage))
    };
    let ours = heap.reach(containers(), is_ours);
    let state = optimizer_state(
        heap,
        |optimizer| reached.contains(optimizer as usize),
        |tensor| ours.contains(tensor as usize),
    );
    let state = heap.reach(state, is_ours);

    let is_only_ours = |node| {
        let is_ours = |&id: &HolderId| {
            named.contains(&id)
                || matches!(survey.holder(id).role, Role::Hidden | Role::Garbage | Role::Native)
        };
        reached.contains(node as usize) && survey.ownership.holders(node).iter().all(is_ours)
    };
    let buffers = heap.buffers().map(|(node, _)| node);
    let storages = buffers.filter(|&node| {
        ours.contains(node as usize) || state.contains(node as usize) || is_only_ours(node)
    });
    Property { storages: storages.collect(), shared: shared.sorted().collect() }
}

/// What to call a model that another shares weights with.
pub fn owner<'a>(survey: &'a Survey<'_>, model: Node, named: &[HolderId]) -> &'a str {
    let others = survey
        .ownership
        .holders(model)
        .iter()
        .filter(|id| !named.contains(id))
        .map(|&id| survey.holder(id));
    others
        .filter(|holder| holder.role != Role::Hidden)
        .map(|holder| holder.name.as_str())
        .next()
        .unwrap_or("another model")
}

/// The state entries of each optimizer that is `whole`, and of each parameter that is `chosen`.
fn optimizer_state(
    heap: &Heap<'_>,
    whole: impl Fn(Node) -> bool,
    chosen: impl Fn(Node) -> bool,
) -> Vec<Node> {
    let mut found = Vec::new();
    for optimizer in heap.all(OPTIMIZER) {
        let entries = own_attribute(heap.object(optimizer), "state")
            .and_then(|state| state.cast_into::<PyDict>().ok());
        for (parameter, state) in entries.into_iter().flatten() {
            if whole(optimizer) || heap.node_of(&parameter).is_some_and(&chosen) {
                found.extend(values(heap, Some(state)));
            }
        }
    }
    found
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
    let targets: FxHashSet<Node> = models.iter().copied().collect();
    let enters = |node| survey.ownership.enters(heap, node) && !targets.contains(&node);
    let live = heap.reach(
        staying.iter().flat_map(|holder| holder.nodes()).filter(|node| !targets.contains(node)),
        enters,
    );
    let each_model = LazyCell::new(|| {
        let parts = models.iter().map(|&model| (model, descendants(heap, [model])));
        parts.map(|(model, parts)| (model, all_storages(&parts), parts)).collect_vec()
    });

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
