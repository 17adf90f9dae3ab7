//! What a target *is*, as opposed to what it refers to: the storages that `release` may take
//! from under other holders.

use std::ops::Range;

use indexmap::IndexMap;
use itertools::Itertools;
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::inspect::{DATA, FUNCTION, GRAD, MODULE, NODE};
use super::models::{
    Claim, descendants, optimizer_state, other_models, staying, storages, table, with_inner,
};
use super::{TENSOR, Torch};
use crate::heap::reflect::own_attribute;
use crate::heap::{Heap, HolderId, Node};
use crate::survey::{Holder, Survey};

/// `leaving` are the variables that are about to be deleted.
pub fn property<'py>(
    survey: &Survey<'py>,
    torch: &Torch<'py>,
    targets: &[Node],
    leaving: &[HolderId],
) -> PyResult<Claim> {
    let heap = &survey.heap;
    let models = targets.iter().copied().filter(|&node| heap.is(node, MODULE)).collect();
    let in_other_models = other_models(survey, &models, leaving);
    let named_tensors = targets.iter().copied().filter(|&node| heap.is(node, TENSOR));

    let (mut claim, mut owned) = (Claim::default(), Vec::new());
    for tensor in
        weights(survey, &models, leaving).into_iter().chain(named_tensors).sorted().dedup()
    {
        match storages(heap, tensor)
            .into_iter()
            .find_map(|storage| Some((storage, *in_other_models.get(&storage)?)))
        {
            Some(shared) => claim.shared.push(shared),
            None => owned.push(tensor),
        }
    }
    // A gradient and an optimizer's state go with their parameter; an optimizer is its state.
    let parameters: FxHashSet<Node> = owned.iter().copied().collect();
    owned.extend(parameters.iter().filter_map(|&tensor| heap.linked(tensor, &GRAD)));
    let state = optimizer_state(
        heap,
        |optimizer| targets.contains(&optimizer),
        |tensor| parameters.contains(&tensor),
    );
    owned.extend(state.into_iter().filter(|&node| heap.is(node, TENSOR)));

    let mut by_storage: IndexMap<Node, Vec<Node>> = IndexMap::new();
    for tensor in owned.into_iter().flat_map(|tensor| with_inner(heap, tensor)).sorted().dedup() {
        let storage = heap.linked(tensor, &DATA);
        if let Some(storage) = storage
            .filter(|storage| heap.matters(*storage) && !in_other_models.contains_key(storage))
        {
            by_storage.entry(storage).or_default().push(tensor);
        }
    }
    for (storage, own) in by_storage {
        if covers_the_others(heap, torch, storage, &own)? {
            claim.storages.push(storage);
        }
    }
    Ok(claim)
}

/// The models' parameters, and their buffers but for those that were only lent to them, such as
/// the class weights of a loss.
fn weights(survey: &Survey<'_>, models: &FxHashSet<Node>, leaving: &[HolderId]) -> Vec<Node> {
    let (heap, modules) = (&survey.heap, descendants(&survey.heap, models.iter().copied()));
    // A compiled wrapper has the model's own table of buffers.
    let tables = modules
        .iter()
        .filter_map(|&module| heap.node_of(&own_attribute(heap.object(module), "_buffers")?));
    let inside: FxHashSet<Node> = tables.chain(modules.iter().copied()).collect();
    let is_outside =
        |node: &Node| !inside.contains(node) && !matches!(heap.kind(*node), Some(NODE | FUNCTION));
    let starts = staying(survey, leaving).flat_map(Holder::nodes).filter(is_outside);
    let outside =
        heap.reach(starts, |node| survey.ownership.enters(heap, node) && is_outside(&node));
    let buffers = modules.iter().flat_map(|&module| table(heap, module, "_buffers"));
    let parameters = modules.iter().flat_map(|&module| table(heap, module, "_parameters"));
    parameters.chain(buffers.filter(|&buffer| !outside.contains(buffer as usize))).collect()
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
        solid.extend(
            footprint(torch, heap.object(tensor))?
                .filter(|(_, is_solid)| *is_solid)
                .map(|(bytes, _)| bytes),
        );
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
