//! Garbage in cycles that pass through C++, which the collector cannot break: a weight tied to its
//! gradient by `backward(create_graph=True)`, or a model that keeps an output whose graph keeps
//! the model, as under checkpointing or through a gradient hook.

use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::PyFunction;

use crate::base::Role;
use crate::frameworks::torch::{
    BASE, FUNCTION, GRAD, GRAPH, HOOKS, NODE, TENSOR, TORCH, Torch, UNPACK_HOOK,
};
use crate::heap::{Heap, Node};
use crate::notebook::Slot;
use crate::survey::Survey;

/// Where a cycle could leave the graph: at a gradient, or for a Python object.
pub fn suspects<'a>(heap: &'a Heap<'_>) -> impl Iterator<Item = Node> + 'a {
    let hooked = heap.all(NODE).filter(|&node| heap.links(node).any(|(_, link)| !link.native));
    let tied = heap
        .all(TENSOR)
        .filter(|&tensor| has_tied_gradient(heap, tensor) || heap.linked(tensor, &HOOKS).is_some());
    tied.chain(hooked).chain(heap.all(FUNCTION)).filter(|&node| heap.reaches_buffer(node))
}

/// Torch shows a saved tensor's unpack hook but not its pack hook. Checkpointing makes both in one
/// closure, so a function over the same cells, with one unseen reference for each use, is the other.
pub fn pack_hooks(heap: &Heap<'_>) -> Vec<Node> {
    let nodes = heap.all(NODE).chain(heap.all(FUNCTION));
    let links = nodes.flat_map(|node| heap.links(node));
    let uses = links.filter(|(_, link)| **link == UNPACK_HOOK).counts_by(|(hook, _)| hook);
    let leading_on = |node: Node| {
        heap.children(node).iter().copied().filter(|&child| heap.reaches_buffer(child))
    };
    let cells = |function: Node| leading_on(function).flat_map(leading_on).sorted().collect_vec();
    let parents = |node: Node| heap.parents(node).iter().copied();
    let mut found = Vec::new();
    for (unpack, count) in
        uses.into_iter().filter(|(hook, _)| heap.object(*hook).is_instance_of::<PyFunction>())
    {
        let own_cells = cells(unpack);
        let siblings =
            own_cells.first().into_iter().flat_map(|&cell| parents(cell)).flat_map(parents);
        found.extend(siblings.filter(|&other| {
            heap.unseen_references(other) == count as isize && cells(other) == own_cells
        }));
    }
    found
}

fn has_tied_gradient(heap: &Heap<'_>, tensor: Node) -> bool {
    heap.linked(tensor, &GRAD).is_some_and(|grad| heap.linked(grad, &GRAPH).is_some())
}

pub fn cuts<'py>(survey: &Survey<'py>) -> PyResult<Vec<Slot<'py>>> {
    let (heap, py) = (&survey.heap, survey.heap.py());
    let only_garbage_holds = survey.held_only_by(|holder| holder.role == Role::Garbage);
    let is_garbage = |node: &Node| heap.reaches_buffer(*node) && only_garbage_holds(*node);
    // Without its corrections to the counts, what C++ holds would pass for garbage.
    if survey.unseen.contains(&TORCH) || !suspects(heap).any(|node| is_garbage(&node)) {
        return Ok(Vec::new());
    }
    let torch = Torch::new(py)?;
    let (mut tensors, mut cuts) = (Vec::new(), Vec::new());
    for node in heap.all(TENSOR).filter(is_garbage) {
        if torch.unseen_native_owners(heap, node)? > 0 {
            continue;
        }
        let is_leaf = heap.linked(node, &GRAPH).is_none();
        // A view cannot be detached, but its base can.
        let has_graph = !is_leaf && heap.linked(node, &BASE).is_none();
        if has_graph || has_tied_gradient(heap, node) {
            tensors.push((heap.object(node).clone(), has_graph));
        }
        let hooks = heap
            .links(node)
            .filter(|(hooks, link)| is_leaf && **link == HOOKS && is_garbage(hooks));
        cuts.extend(hooks.map(|(hooks, _)| Slot::method(heap.object(hooks).clone(), "clear")));
    }
    cuts.push(Slot::Call(Box::new(move || {
        let torch = Torch::new(py)?;
        tensors.iter().try_for_each(|(tensor, has_graph)| {
            if *has_graph {
                torch.call("detach_", (tensor,)).map(drop)
            } else {
                torch.set(tensor, "grad", py.None())
            }
        })
    })));
    Ok(cuts)
}
