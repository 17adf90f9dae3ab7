//! Decides which buffers a move takes, and has each framework check its own.

use std::cmp::Reverse;

use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::PyType;
use rustc_hash::FxHashMap;

use crate::base::{Offload, Place, ReclaimError, Registered, Role};
use crate::heap::{Buffer, HolderId, Node};
use crate::notebook::Target;
use crate::offload::{Destination, MoveItem, Refusal, Selection};
use crate::survey::{Hazards, Survey};
use crate::traits::{Contents, Mover};

const SMALL_BYTES: usize = 256 << 10;

/// Which buffers a move is about.
pub struct MoveRequest<'a, 'py> {
    pub targets: &'a [Target<'py>],
    /// Given a buffer and its origin.
    pub wants: &'a dyn Fn(Buffer, Place) -> bool,
    /// Any other move leaves alone what another model shares, as that model would stop working.
    pub is_restoring: bool,
    pub force: bool,
    /// Whether paged memory moves by its pages, and keeps its addresses.
    pub keeps_addresses: bool,
}

pub struct MovePlan<'a> {
    pub selections: Vec<Box<dyn Selection + 'a>>,
    pub paged: Vec<Node>,
    /// What a variant has put on the host, for `restore`.
    pub overflowed: Vec<Node>,
    pub refusals: Vec<Refusal>,
    /// Whether a look at the variables alone has proved too little.
    pub needs_whole_heap: bool,
}

impl<'a> MovePlan<'a> {
    /// Each item is bound for its origin until its destination is changed.
    pub fn new<'py>(survey: &'a Survey<'py>, request: &MoveRequest<'_, 'py>) -> PyResult<Self> {
        let heap = &survey.heap;
        let movers = survey.seen::<dyn Mover>();
        let mut origins = FxHashMap::default();
        for mover in &movers {
            origins.extend(mover.origins(survey)?);
        }
        let item = |node| {
            let mut buffer = heap.buffer(node)?;
            let origin = origins.get(&node).copied().unwrap_or(buffer.place);
            if origin != buffer.place {
                buffer.offload.get_or_insert(Offload::Parked);
            }
            let (bytes, destination) = (buffer.bytes as usize, Destination::Allocated(origin));
            (request.wants)(buffer, origin).then_some(MoveItem { node, bytes, origin, destination })
        };

        let Contents { mut buffers, mut shared } = contents(survey, request, &movers);
        let is_paged = |node: &mut Node| {
            request.keeps_addresses
                && heap.buffer(*node).is_some_and(super::fit::on_request::is_paged)
        };
        let paged = buffers.extract_if(.., is_paged).collect();
        let has_overflowed = |node: &mut Node| {
            let buffer = heap.buffer(*node).filter(|_| request.is_restoring);
            buffer.is_some_and(|it| it.place.is_gpu() && it.bytes_at(Place::Host) > 0)
        };
        let overflowed = buffers.extract_if(.., has_overflowed).collect_vec();
        let needs_whole_heap = !overflowed.is_empty();
        shared.retain(|&(node, _)| item(node).is_some());
        // Large first, so that restoring fragments nothing, and small ones fill the last of the RAM.
        let mut candidates = buffers.iter().filter_map(|&node| item(node)).collect_vec();
        candidates.sort_by_key(|item| Reverse(item.bytes));
        let mut this =
            Self { selections: Vec::new(), paged, overflowed, refusals: shared, needs_whole_heap };
        // One that lies inside another object's memory is no buffer of its own.
        for &node in origins.keys().filter(|&&node| heap.buffer(node).is_none()) {
            let outer = heap
                .enclosing(node)
                .filter(|outer| buffers.binary_search(outer).is_ok() && request.is_restoring);
            this.refusals
                .extend(outer.map(|outer| (outer, "its memory is another object's".into())));
        }
        let changes_addresses =
            needs_whole_heap || candidates.iter().any(|item| is_on_a_device(survey, item));
        if changes_addresses && !request.force {
            require_no_graph(survey)?;
        }

        let is_too_small = |item: &mut MoveItem| {
            let takes_it = |it: &&Registered<dyn Mover>| {
                it.advice_for_small_buffers().is_none() && heap.is(item.node, it.kind())
            };
            item.bytes < SMALL_BYTES && item.origin == Place::Host && !movers.iter().any(takes_it)
        };
        let small = candidates.extract_if(.., is_too_small).collect_vec();
        // Beside what does move, a table's column names and the like are not worth a line.
        if candidates.is_empty()
            || small.iter().map(|item| item.bytes).sum::<usize>() >= SMALL_BYTES
        {
            let advice = movers.iter().filter_map(|mover| mover.advice_for_small_buffers());
            let reason = ["arrays under 256 KiB stay in RAM"].into_iter().chain(advice).join("; ");
            this.refusals.extend(small.iter().map(|item| (item.node, reason.clone())));
        }

        for mover in movers {
            let own =
                candidates.extract_if(.., |item| heap.is(item.node, mover.kind())).collect_vec();
            if !own.is_empty() {
                let selected = mover.select(survey, request.targets, own)?;
                this.selections.push(selected.selection);
                this.refusals.extend(selected.refusals);
                this.needs_whole_heap |= selected.needs_whole_heap;
            }
        }
        let unmovable = candidates.iter().filter_map(|it| Some((it.node, heap.kind(it.node)?)));
        this.refusals
            .extend(unmovable.map(|(node, kind)| (node, format!("a {kind} cannot be moved"))));
        Ok(this)
    }

    pub fn items(&mut self) -> impl Iterator<Item = &mut MoveItem> {
        self.selections.iter_mut().flat_map(|selection| selection.items())
    }
}

/// With no target, all that is alive.
fn contents(
    survey: &Survey<'_>,
    request: &MoveRequest<'_, '_>,
    movers: &[&Registered<dyn Mover>],
) -> Contents {
    let heap = &survey.heap;
    let among = |is_taken: &dyn Fn(Node) -> bool| Contents {
        buffers: heap.buffers().map(|(node, _)| node).filter(|&node| is_taken(node)).collect(),
        shared: Vec::new(),
    };
    if request.targets.is_empty() {
        return among(&survey.held_by(|holder| holder.role != Role::Garbage));
    }
    let named: Vec<HolderId> = survey.variables_of(request.targets);
    let nodes = request.targets.iter().filter_map(|it| heap.node_of(&it.object)).collect_vec();
    let known =
        movers.iter().find_map(|it| it.contents(survey, &nodes, &named, !request.is_restoring));
    known.unwrap_or_else(|| {
        // What a class holds belongs to all its instances.
        let reach = heap.reach(nodes.into_iter().filter(|&node| !heap.is_boundary(node)), |node| {
            survey.ownership.enters(heap, node) && !heap.object(node).is_instance_of::<PyType>()
        });
        among(&|node| reach.contains(node as usize))
    })
}

fn is_on_a_device(survey: &Survey<'_>, item: &MoveItem) -> bool {
    let buffer = survey.heap.buffer(item.node);
    buffer.is_some_and(|buffer| buffer.place.is_gpu() || buffer.offload == Some(Offload::Spilled))
}

fn require_no_graph(survey: &Survey<'_>) -> PyResult<()> {
    let Some(graph) = Hazards::of(survey).graph else { return Ok(()) };
    Err(ReclaimError::new_err(format!(
        "nothing was moved, because {} and would go on using the old addresses. {}, or pass \
         force=True if it does not use these tensors",
        graph.finding, graph.remedy
    )))
}
