//! What a move takes: all that the targets contain, and whatever only they hold. An optimizer
//! does not contain its parameters, nor a tensor its autograd graph.

use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::PyType;
use rustc_hash::{FxHashMap, FxHashSet};

use super::models::{optimizer_state, other_models, owner};
use crate::base::Role;
use crate::frameworks::torch::{DATA, FUNCTION, MODULE, NODE, OPTIMIZER};
use crate::heap::{HolderId, Node};
use crate::survey::Survey;
use crate::traits::Contents;

pub fn contents(
    survey: &Survey<'_>,
    targets: &[Node],
    named: &[HolderId],
    spares_other_models: bool,
) -> Contents {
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

    let models = FxHashSet::from_iter(heap.all(MODULE).filter(|&it| contained[it as usize]));
    let in_other_models = if spares_other_models && !models.is_empty() {
        other_models(survey, &models, named)
    } else {
        FxHashMap::default()
    };
    let shared = in_other_models.iter().filter(|&(&storage, _)| contained[storage as usize]);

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

    let no_one_else_holds = survey.ownership.every_holder(|id| {
        named.contains(&id)
            || matches!(survey.holder(id).role, Role::Hidden | Role::Garbage | Role::Native)
    });
    let is_only_ours = |node| reached.contains(node as usize) && no_one_else_holds(node);
    let buffers = heap.buffers().map(|(node, _)| node);
    let storages = buffers.filter(|&node| {
        ours.contains(node as usize) || state.contains(node as usize) || is_only_ours(node)
    });
    let refusal = |(&storage, &model)| {
        (storage, format!("{} shares it; name that too", owner(survey, model, named)))
    };
    Contents { buffers: storages.collect(), shared: shared.sorted().map(refusal).collect() }
}
