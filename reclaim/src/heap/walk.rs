//! The breadth-first walk that turns Python's heap into a [`Heap`].

use std::mem;
use std::ops::Range;

use itertools::Itertools;
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use super::graph::{Adjacency, Label};
use super::traverse::{Objects, Tag};
use super::{Findings, Heap, Inspector, Link, Node};
use crate::base::split_fatal;

/// Nodes traversed together, so that their referents can be fetched ahead of need.
const BATCH: usize = 512;
/// What the walk and the analyses after it take, beside the pages of the address index.
const BYTES_PER_NODE: usize = 46;
const BYTES_PER_EDGE: usize = 9;
/// A buffer, and the Python objects that a framework makes to answer.
const BYTES_PER_INSPECTED: usize = 128;

/// What the inspectors found in one batch, in the order of its nodes.
#[derive(Default)]
struct Inspection {
    links: Vec<(Node, Node, Label)>,
    dead_ends: Vec<usize>,
}

pub struct Walk<'a, 'py> {
    /// Its rows end at the next node to traverse.
    heap: Heap<'py>,
    inspectors: Vec<Box<dyn Inspector<'py> + 'py>>,
    /// For each of the heap's kinds, its inspector's position.
    inspector_of: Vec<usize>,
    inspected: usize,
    /// Edges out of nodes that may have been traversed already.
    late_edges: Vec<(Node, Node)>,
    /// Nodes from this one on were found only in the collector's list.
    first_unrooted: Node,
    /// Told how many objects have been seen.
    progress: &'a dyn Fn(u64),
}

impl<'a, 'py> Walk<'a, 'py> {
    /// No edge leads into `walls` or `boundaries`: a path through one belongs to no one. Edges
    /// lead out of boundaries only.
    pub fn new(
        py: Python<'py>,
        inspectors: Vec<Box<dyn Inspector<'py> + 'py>>,
        walls: &[Bound<'py, PyAny>],
        boundaries: &[Bound<'py, PyAny>],
        budget_bytes: u64,
        progress: &'a dyn Fn(u64),
    ) -> Self {
        let (mut patterns, mut kinds, mut inspector_of) = (Vec::new(), Vec::new(), Vec::new());
        for (at, inspector) in inspectors.iter().enumerate() {
            for (pattern, kind) in inspector.patterns() {
                kinds.push(kind);
                inspector_of.push(at);
                patterns.push((pattern, Tag::try_from(kinds.len()).expect("too many patterns")));
            }
        }
        let mut objects = Objects::new(py, patterns);
        let mut forward = Adjacency::new();
        walls.iter().for_each(|wall| _ = objects.intern(wall));
        (0..objects.len()).for_each(|_| forward.end_row());
        boundaries.iter().for_each(|boundary| _ = objects.intern(boundary));
        let (links, buffers, reaches_buffer, stack_references, natively_held, backward) =
            Default::default();
        Self {
            heap: Heap {
                boundaries: objects.len() as Node,
                objects,
                kinds,
                forward,
                links,
                buffers,
                reaches_buffer,
                stack_references,
                natively_held,
                backward,
                enclosed: Vec::new(),
                unreadable: 0,
                // Node and edge numbers are 32 bits wide.
                budget_bytes: (budget_bytes as usize).min(u32::MAX as usize * BYTES_PER_EDGE / 2),
                used_bytes: 0,
            },
            inspectors,
            inspector_of,
            inspected: 0,
            late_edges: Vec::new(),
            first_unrooted: Node::MAX,
            progress,
        }
    }

    /// Makes sure that `object` is walked. `None` means that it cannot hold anything.
    pub fn add(&mut self, object: &Bound<'py, PyAny>) -> Option<Node> {
        self.heap.objects.intern(object)
    }

    pub fn is_boundary(&self, node: Node) -> bool {
        self.heap.is_boundary(node)
    }

    /// Like `add`, for a reference that a running frame holds and no traversal reports.
    pub fn add_from_stack(&mut self, object: &Bound<'py, PyAny>) -> Option<Node> {
        self.add(object).inspect(|&node| self.heap.stack_references.push(node))
    }

    /// Walks from all that was added, then adds what else the collector tracks: garbage, and
    /// objects that only native code holds.
    pub fn add_the_rest(&mut self) -> PyResult<()> {
        self.drain()?;
        self.first_unrooted = self.heap.len() as Node;
        let everything = self.heap.py().import("gc")?.call_method0("get_objects")?;
        let claims = self.heap.kinds.iter().zip(&self.inspector_of).zip(1..);
        let is_unsafe = |kind, at: usize| self.inspectors[at].unsafe_to_pick_up().contains(kind);
        let unsafe_tags =
            claims.filter(|&((kind, &at), _)| is_unsafe(kind, at)).map(|it| it.1).collect_vec();
        self.heap.objects.intern_rest(&everything.cast_into::<PyList>()?, &unsafe_tags);
        // The list took eight bytes an object, which would stay resident.
        crate::base::malloc::trim();
        Ok(())
    }

    pub fn finish(mut self) -> PyResult<Heap<'py>> {
        self.drain()?;
        let mut heap = self.heap;
        heap.objects.shrink();
        heap.stack_references.sort_unstable();
        heap.enclosed = heap.buffers.merge_overlaps(|node| node < self.first_unrooted);
        heap.enclosed.sort_unstable();
        self.late_edges.extend(&heap.enclosed);
        heap.buffers.measure();
        heap.forward.append(self.late_edges);
        heap.reaches_buffer =
            heap.backward().reachable(heap.buffers().map(|(node, _)| node), |_| true);
        Ok(heap)
    }

    fn drain(&mut self) -> PyResult<()> {
        while self.heap.forward.rows() < self.heap.len() {
            let start = self.heap.forward.rows();
            let batch = start..self.heap.len().min(start + BATCH);
            let inspection = self.inspect(batch.clone())?;
            (self.progress)(batch.end as u64);
            self.heap.py().check_signals()?;
            self.traverse(batch, inspection)?;
        }
        Ok(())
    }

    /// The buffers go straight into the heap.
    fn inspect(&mut self, batch: Range<usize>) -> PyResult<Inspection> {
        let (py, mut found, mut all) = (self.heap.py(), Findings::default(), Inspection::default());
        for node in batch.map(|node| node as Node) {
            let Some(claim) = usize::from(self.heap.objects.tags()[node as usize]).checked_sub(1)
            else {
                continue;
            };
            let inspector = &self.inspectors[self.inspector_of[claim]];
            found.kind = self.heap.kinds[claim];
            py.check_signals()?;
            // What an object refuses to tell shows up later as unexplained memory.
            let outcome = inspector.inspect(self.heap.object(node), &mut found);
            self.heap.unreadable += usize::from(split_fatal(py, outcome)?.is_err());
            self.inspected += 1;
            all.dead_ends.extend(mem::take(&mut found.is_dead_end).then_some(node as usize));
            if let Some(buffer) = found.buffer.take() {
                self.heap.buffers.push(node, buffer);
            }
            for ends in found.elsewhere.drain(..) {
                let [source, target] =
                    ends.map(|end| self.add(&end).filter(|&end| !self.is_boundary(end)));
                self.late_edges.extend(source.zip(target));
            }
            for (target, link) in found.links.drain(..) {
                if let Some(target) = self.add(&target).filter(|&target| !self.is_boundary(target))
                {
                    all.links.push((node, target, self.label(link)));
                }
            }
        }
        Ok(all)
    }

    fn label(&mut self, link: &'static Link) -> Label {
        let known = &mut self.heap.links;
        let at = known.iter().position(|&other| std::ptr::eq(other, link)).unwrap_or_else(|| {
            known.push(link);
            known.len() - 1
        });
        Label::try_from(at + 1).expect("too many sorts of link")
    }

    fn traverse(&mut self, batch: Range<usize>, inspection: Inspection) -> PyResult<()> {
        let Heap { objects, forward, boundaries, budget_bytes, used_bytes, .. } = &mut self.heap;
        *used_bytes = objects.len() * BYTES_PER_NODE
            + forward.edges() * BYTES_PER_EDGE
            + self.inspected * BYTES_PER_INSPECTED
            + objects.index_bytes();
        // Each referent of the batch may turn out to be a new node.
        let room = budget_bytes.saturating_sub(*used_bytes) / (BYTES_PER_NODE / 2);
        let mut links = inspection.links.into_iter().peekable();
        let outcome =
            objects.traverse(batch, &inspection.dead_ends, room, |referent| match referent {
                Some(node) if node >= *boundaries => forward.push(node),
                Some(_) => {}
                None => {
                    let node = forward.rows() as Node;
                    while let Some((_, target, label)) = links.next_if(|link| link.0 == node) {
                        forward.push_labelled(target, label);
                    }
                    forward.end_row();
                }
            });
        outcome.map_err(|error| {
            if error.is_instance_of::<PyMemoryError>(self.heap.py()) {
                self.heap.over_budget()
            } else {
                error
            }
        })
    }
}
