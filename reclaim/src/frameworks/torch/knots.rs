//! `backward(create_graph=True)` ties a weight to its gradient in a cycle of C++ references,
//! which outlives the model and which the collector cannot break.

use pyo3::prelude::*;

use super::inspect::{GRAD, GRAPH};
use super::{TENSOR, Torch};
use crate::heap::{Heap, Node};
use crate::notebook::{Role, Slot};
use crate::survey::Survey;

/// The tensors whose gradient has a graph of its own.
pub fn knotted<'a>(heap: &'a Heap<'_>) -> impl Iterator<Item = Node> + 'a {
    heap.all(TENSOR).filter(|&tensor| {
        heap.linked(tensor, &GRAD).is_some_and(|grad| heap.linked(grad, &GRAPH).is_some())
    })
}

pub fn cuts<'py>(survey: &Survey<'py>) -> PyResult<Vec<Slot<'py>>> {
    let (heap, py) = (&survey.heap, survey.heap.py());
    let mut cuts = Vec::new();
    for node in knotted(heap)
        .filter(|&node| survey.holders_of(node).all(|holder| holder.role == Role::Garbage))
    {
        if Torch::new(py)?.unseen_native_owners(heap, node)? == 0 {
            let tensor = heap.object(node).clone();
            cuts.push(Slot::Call(Box::new(move || {
                Torch::new(py)?.set(&tensor, "grad", py.None())
            })));
        }
    }
    Ok(cuts)
}
