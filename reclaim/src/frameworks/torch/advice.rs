//! Recognises the usual ways to hold memory by accident.

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::{DATA, GRAPH, MODULE, OPTIMIZER, TENSOR, Torch};
use crate::base::{MIB, Place, Role};
use crate::heap::{HolderId, Node, Tree};
use crate::survey::Survey;

/// A tensor with no more elements than this is taken for a batch of losses.
const FEW_ELEMENTS: u64 = 1024;
/// A slice is small if its storage is this many times larger.
const SLICE_RATIO: u64 = 4;
/// A clone would take a block of 512 bytes itself.
const SMALLEST_PINNED_BYTES: u64 = 512 * SLICE_RATIO;

pub fn advise(survey: &Survey<'_>, id: HolderId, place: Place) -> PyResult<Option<String>> {
    // What a named model holds is no accident, so only the rest has weight.
    let in_named_model = survey.held_by(|holder| {
        holder.role == Role::Variable && holder.nodes().any(|entry| survey.heap.is(entry, MODULE))
    });
    let tree = survey.tree(id, place, |node| !in_named_model(node));
    if tree.total_bytes() < MIB {
        return Ok(None);
    }
    let torch = Torch::new(survey.heap.py())?;
    let advice = match kept_graph(survey, &torch, &tree)? {
        Some(advice) => Some(advice),
        None if pins_by_slices(survey, &torch, &tree)? => {
            Some("a small slice keeps its whole storage: store slice.clone()")
        }
        None if outlived_its_model(survey, &tree) => {
            Some("no variable names its model any more: release it if training is over")
        }
        None => None,
    };
    Ok(advice.map(str::to_owned))
}

fn kept_graph<'py>(
    survey: &Survey<'py>,
    torch: &Torch<'py>,
    tree: &Tree,
) -> PyResult<Option<&'static str>> {
    let heap = &survey.heap;
    let entrances = tree.nodes().iter().enumerate().filter_map(|(at, &node)| {
        let graph = heap.linked(node, &GRAPH).filter(|_| heap.is(node, TENSOR))?;
        Some((tree.bytes(tree.children(at).find(|&child| tree.nodes()[child] == graph)?), node))
    });
    let mut in_graphs = 0;
    let heaviest = entrances.inspect(|(bytes, _)| in_graphs += bytes).max();
    let Some((_, tensor)) = heaviest.filter(|_| in_graphs * 4 >= tree.total_bytes()) else {
        return Ok(None);
    };
    Ok(Some(match torch.call("numel", (heap.object(tensor),))?.extract()? {
        0 | 1 => "store loss.item(), not loss",
        2..=FEW_ELEMENTS => "store losses.tolist(), not the tensor",
        _ => "computed with gradients on: use torch.no_grad(), or store output.detach()",
    }))
}

fn pins_by_slices<'py>(survey: &Survey<'py>, torch: &Torch<'py>, tree: &Tree) -> PyResult<bool> {
    let (heap, nodes, roots) = (&survey.heap, tree.nodes(), tree.roots());
    // A view's base is reached only through the view, so it is not what the user kept.
    let is_kept = |&at: &usize| roots.contains(&at) || !heap.is(nodes[tree.parent(at)], TENSOR);
    let mut used: FxHashMap<Node, u64> = FxHashMap::default();
    let is_large = |&storage: &Node| {
        heap.buffer(storage).is_some_and(|buffer| buffer.bytes >= SMALLEST_PINNED_BYTES)
    };
    let kept = (0..nodes.len()).filter(is_kept).map(|at| nodes[at]);
    for tensor in kept.filter(|&node| heap.is(node, TENSOR)) {
        if let Some(storage) = heap.linked(tensor, &DATA).filter(is_large) {
            *used.entry(storage).or_default() +=
                torch.element_bytes(heap.object(tensor)).unwrap_or(u64::MAX / MIB);
        }
    }
    let is_pinned = |&at: &usize| {
        used.get(&nodes[at]).is_some_and(|used| used.saturating_mul(SLICE_RATIO) <= tree.bytes(at))
    };
    let pinned: u64 = (0..nodes.len()).filter(is_pinned).map(|at| tree.bytes(at)).sum();
    Ok(pinned * 2 >= tree.total_bytes())
}

/// Whether the holder has an optimizer whose parameters carry weight, so are in no named model.
fn outlived_its_model(survey: &Survey<'_>, tree: &Tree) -> bool {
    let heap = &survey.heap;
    let is_parameter = |node: Node| {
        heap.is(node, TENSOR) && crate::heap::class_name(heap.object(node)) == "Parameter"
    };
    let is_named = |node: Node| {
        survey.holders.iter().any(|it| it.role == Role::Variable && it.nodes().eq([node]))
    };
    tree.nodes().iter().any(|&node| heap.is(node, OPTIMIZER))
        && tree
            .nodes()
            .iter()
            .enumerate()
            .any(|(at, &node)| tree.bytes(at) > 0 && is_parameter(node) && !is_named(node))
}
