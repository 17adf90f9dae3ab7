//! What a target *is*, as opposed to what it refers to: the storages that `release` may take
//! from under other holders.

use std::ops::Range;

use indexmap::IndexMap;
use itertools::Itertools;
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::keepers::{Released, kept_tensors};
use super::models::{descendants, optimizer_state, other_models, storages, weights, with_inner};
use crate::frameworks::torch::{DATA, GRAD, MODULE, TENSOR, Torch};
use crate::heap::{Heap, HolderId, Node};
use crate::survey::Survey;

#[derive(Default)]
pub struct Property {
    pub storages: Vec<Node>,
    /// Of those, the ones behind a model's weight that the user does not keep as that very tensor.
    pub in_models: FxHashSet<Node>,
    /// Storages that another model also uses, each with that model.
    pub shared: Vec<(Node, Node)>,
    /// The tensors that the user keeps as data, each with a holder that does.
    pub kept: FxHashMap<Node, HolderId>,
}

/// `leaving` are the variables that are about to be deleted.
pub fn property<'py>(
    survey: &Survey<'py>,
    torch: &Torch<'py>,
    targets: &[Node],
    leaving: &[HolderId],
) -> PyResult<Property> {
    let heap = &survey.heap;
    let models = targets.iter().copied().filter(|&node| heap.is(node, MODULE)).collect();
    let in_other_models = other_models(survey, &models, leaving);
    let modules = descendants(heap, models);
    let weights: FxHashSet<Node> =
        modules.iter().flat_map(|&module| weights(heap, module)).collect();
    let named_tensors = targets.iter().copied().filter(|&node| heap.is(node, TENSOR));

    let (mut property, mut primary) = (Property::default(), FxHashSet::default());
    for tensor in weights.iter().copied().chain(named_tensors).sorted().dedup() {
        let mut storages = storages(heap, tensor).into_iter();
        match storages.find_map(|storage| Some((storage, *in_other_models.get(&storage)?))) {
            Some(shared) => property.shared.push(shared),
            None => _ = primary.insert(tensor),
        }
    }
    let tensors = with_training_state(heap, targets, &primary, |_| true);
    property.kept = kept_tensors(
        survey,
        &Released { targets, variables: leaving, modules: &modules, tensors: &tensors },
    );
    let is_taken = |tensor| !property.kept.contains_key(&tensor);

    let mut by_storage: IndexMap<Node, Vec<Node>> = IndexMap::new();
    for tensor in with_training_state(heap, targets, &primary, is_taken).into_iter().sorted() {
        let storage = heap.linked(tensor, &DATA);
        if let Some(storage) = storage.filter(|storage| {
            heap.reaches_buffer(*storage) && !in_other_models.contains_key(storage)
        }) {
            by_storage.entry(storage).or_default().push(tensor);
        }
    }
    property.in_models =
        weights.into_iter().filter(|&it| is_taken(it)).flat_map(|it| storages(heap, it)).collect();
    for (storage, own) in by_storage {
        if covers_the_others(heap, torch, storage, &own)? {
            property.storages.push(storage);
        }
    }
    Ok(property)
}

/// A gradient and an optimizer's state go with their parameter; an optimizer is its state.
fn with_training_state(
    heap: &Heap<'_>,
    targets: &[Node],
    primary: &FxHashSet<Node>,
    is_taken: impl Fn(Node) -> bool,
) -> FxHashSet<Node> {
    let goes = |tensor| primary.contains(&tensor) && is_taken(tensor);
    let gradients = primary.iter().filter(|&&it| goes(it)).filter_map(|&it| heap.linked(it, &GRAD));
    let state = optimizer_state(heap, |optimizer| targets.contains(&optimizer), goes);
    let all =
        primary.iter().copied().chain(gradients).chain(state).filter(|&it| heap.is(it, TENSOR));
    all.flat_map(|tensor| with_inner(heap, tensor)).collect()
}

/// Whether every other tensor on the storage shows only bytes of `own`, which is sorted. A slice
/// is not the tensor that it was cut from, nor the slice beside it.
fn covers_the_others<'py>(
    heap: &Heap<'py>,
    torch: &Torch<'py>,
    storage: Node,
    own: &[Node],
) -> PyResult<bool> {
    let is_other = |alias: &&Node| heap.is(**alias, TENSOR) && own.binary_search(alias).is_err();
    let others = heap.parents(storage).iter().filter(is_other).collect_vec();
    if others.is_empty() {
        return Ok(true);
    }
    let mut solid = Vec::new();
    for &tensor in own {
        if let Some((bytes, true)) = footprint(torch, heap.object(tensor))? {
            solid.push(bytes);
        }
    }
    solid.sort_by_key(|bytes| bytes.start);
    let join = |a: Range<u64>, b: Range<u64>| {
        if b.start <= a.end { Ok(a.start..a.end.max(b.end)) } else { Err((a, b)) }
    };
    let solid = solid.into_iter().coalesce(join).collect_vec();
    for &other in others {
        let Some((bytes, _)) = footprint(torch, heap.object(other))? else { return Ok(false) };
        let around = solid[..solid.partition_point(|own| own.start <= bytes.start)].last();
        if !bytes.is_empty() && around.is_none_or(|own| own.end < bytes.end) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The bytes of its storage that a tensor spans, and whether it shows every one of them.
fn footprint<'py>(
    torch: &Torch<'py>,
    tensor: &Bound<'py, PyAny>,
) -> PyResult<Option<(Range<u64>, bool)>> {
    // Sparse and nested tensors have no strides.
    let Ok(strides) =
        torch.call("stride", (tensor,)).and_then(|strides| strides.extract::<Vec<u64>>())
    else {
        return Ok(None);
    };
    let shape: Vec<u64> = torch.get(tensor, "shape")?.extract()?;
    if shape.contains(&0) {
        return Ok(Some((0..0, false)));
    }
    let (mut elements, mut is_solid) = (1, true);
    for (stride, length) in
        strides.into_iter().zip(shape).filter(|&(_, length)| length > 1).sorted()
    {
        is_solid &= stride <= elements;
        elements += (length - 1) * stride;
    }
    let first: u64 = torch.call("storage_offset", (tensor,))?.extract()?;
    let item_bytes: u64 = torch.get(tensor, "itemsize")?.extract()?;
    Ok(Some((first * item_bytes..(first + elements) * item_bytes, is_solid)))
}
