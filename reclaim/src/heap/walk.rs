//! The breadth-first walk that turns Python's heap into a [`Heap`].

use std::mem;

use bytesize::ByteSize;
use itertools::Itertools;
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use super::graph::Adjacency;
use super::raw::Objects;
use super::{Buffer, Findings, Heap, Inspector, Kind, Link, Node, overlap};
use crate::error::{ReclaimError, survivable};
use crate::progress::Progress;

/// Nodes traversed together, so that their referents can be fetched ahead of need.
const BATCH: usize = 512;
/// What the walk and the analyses after it take, beside the address index.
const BYTES_PER_NODE: usize = 40;
const BYTES_PER_EDGE: usize = 8;
/// An inspector's findings, and the Python objects that a framework makes to answer.
const BYTES_PER_INSPECTED: usize = 300;

pub struct Walk<'py> {
    objects: Objects<'py>,
    inspectors: Vec<Box<dyn Inspector<'py> + 'py>>,
    /// For each pattern: its inspector's position, and its kind.
    claims: Vec<(usize, Kind)>,
    budget_bytes: usize,
    boundaries: Node,
    forward: Adjacency,
    buffers: Vec<(Node, Buffer)>,
    kinds: Vec<(Node, Kind)>,
    links: Vec<(Node, Node, &'static Link)>,
    stack_references: Vec<Node>,
    /// How many of `links` and `buffers` have their edge in `forward`.
    placed: (usize, usize),
    /// Nodes from this one on were found only in the collector's list.
    first_unrooted: Node,
    progress: Progress,
}

impl<'py> Walk<'py> {
    /// No edge leads into `walls` or `boundaries`: a path through one belongs to no one. Edges
    /// lead out of boundaries only.
    pub fn new(
        py: Python<'py>,
        inspectors: Vec<Box<dyn Inspector<'py> + 'py>>,
        walls: &[Bound<'py, PyAny>],
        boundaries: &[Bound<'py, PyAny>],
        budget_bytes: u64,
    ) -> Self {
        let (patterns, claims) = (inspectors.iter().enumerate())
            .flat_map(|(at, inspector)| {
                inspector.patterns().into_iter().map(move |(pattern, kind)| (pattern, (at, kind)))
            })
            .unzip();
        let mut objects = Objects::new(py, patterns);
        let mut forward = Adjacency::new();
        walls.iter().for_each(|wall| _ = objects.intern(wall));
        (0..objects.len()).for_each(|_| forward.end_row());
        objects.claimed.clear();
        boundaries.iter().for_each(|boundary| _ = objects.intern(boundary));
        Self {
            boundaries: objects.len() as Node,
            objects,
            inspectors,
            claims,
            // Node and edge numbers are 32 bits wide.
            budget_bytes: (budget_bytes as usize).min(u32::MAX as usize * BYTES_PER_EDGE / 2),
            forward,
            progress: Progress::objects("Looking for tensors"),
            buffers: Vec::new(),
            kinds: Vec::new(),
            links: Vec::new(),
            stack_references: Vec::new(),
            placed: (0, 0),
            first_unrooted: Node::MAX,
        }
    }

    /// Makes sure that `object` is walked. `None` means that it cannot hold anything.
    pub fn add(&mut self, object: &Bound<'py, PyAny>) -> Option<Node> {
        self.objects.intern(object)
    }

    pub fn is_boundary(&self, node: Node) -> bool {
        node < self.boundaries
    }

    /// Like `add`, for a reference that a running frame holds and no traversal reports.
    pub fn add_from_stack(&mut self, object: &Bound<'py, PyAny>) -> Option<Node> {
        self.add(object).inspect(|&node| self.stack_references.push(node))
    }

    /// Walks from all that was added, then adds what else the collector tracks: garbage, and
    /// objects that only native code holds.
    pub fn add_the_rest(&mut self) -> PyResult<()> {
        self.drain()?;
        self.first_unrooted = self.objects.len() as Node;
        let everything = self.objects.py().import("gc")?.call_method0("get_objects")?;
        let is_unsafe = |&(inspector, kind): &(usize, Kind)| {
            self.inspectors[inspector].unsafe_to_pick_up().contains(&kind)
        };
        self.objects.intern_rest(
            &everything.cast_into::<PyList>()?,
            &self.claims.iter().map(is_unsafe).collect_vec(),
        );
        Ok(())
    }

    pub fn finish(mut self) -> PyResult<Heap<'py>> {
        self.drain()?;
        self.objects.shrink();

        for (inner, outer) in overlap::merge(&mut self.buffers, |node| node < self.first_unrooted) {
            self.forward.replace_last_edge(inner, outer);
        }
        let backward = self.forward.reversed();
        self.stack_references.sort_unstable();
        Ok(Heap {
            reaches_buffer: backward.reachable(self.buffers.iter().map(|entry| entry.0), |_| true),
            natively_held: self
                .links
                .iter()
                .filter(|link| link.2.native)
                .map(|link| link.1)
                .sorted_unstable()
                .collect(),
            has_kind: self.kinds.iter().map(|entry| entry.0 as usize).collect(),
            objects: self.objects,
            boundaries: self.boundaries,
            forward: self.forward,
            backward,
            buffers: self.buffers,
            kinds: self.kinds,
            links: self.links,
            stack_references: self.stack_references,
        })
    }

    fn drain(&mut self) -> PyResult<()> {
        while self.forward.rows() < self.objects.len() {
            let end = self.objects.len().min(self.forward.rows() + BATCH);
            self.inspect_claimed()?;
            self.progress.set(end as u64);
            self.objects.py().check_signals()?;
            self.traverse_up_to(end)?;
        }
        Ok(())
    }

    fn inspect_claimed(&mut self) -> PyResult<()> {
        let py = self.objects.py();
        let mut found = Findings::default();
        for (node, pattern) in mem::take(&mut self.objects.claimed) {
            let (inspector, kind) = self.claims[pattern];

            py.check_signals()?;
            // What an object refuses to tell shows up later as unexplained memory.
            let _ = survivable(
                py,
                self.inspectors[inspector].inspect(kind, self.objects.get(node), &mut found),
            )?;
            self.kinds.push((node, kind));
            self.buffers.extend(found.buffer.take().map(|buffer| (node, buffer)));
            for (target, link) in found.links.drain(..) {
                let target =
                    self.objects.intern(&target).filter(|&target| target >= self.boundaries);
                self.links.extend(target.map(|target| (node, target, link)));
            }
        }
        Ok(())
    }

    fn traverse_up_to(&mut self, end: usize) -> PyResult<()> {
        let used = self.objects.len() * BYTES_PER_NODE
            + self.forward.edges() * BYTES_PER_EDGE
            + (self.kinds.len() + self.objects.claimed.len()) * BYTES_PER_INSPECTED
            + self.objects.index_bytes();
        // Each referent of the batch may turn out to be a new node.
        let room = self.budget_bytes.saturating_sub(used) / (BYTES_PER_NODE / 2);
        let Self { forward, links, buffers, placed, boundaries, .. } = self;
        let outcome = self.objects.traverse(forward.rows()..end, room, |referent| match referent {
            Some(node) if node >= *boundaries => forward.push(node),
            Some(_) => {}
            None => {
                let node = forward.rows() as Node;
                while let Some(link) = links.get(placed.0).filter(|link| link.0 == node) {
                    forward.push(link.1);
                    placed.0 += 1;
                }
                // A buffer's last edge is a loop, to be pointed at any buffer that encloses it.
                if buffers.get(placed.1).is_some_and(|buffer| buffer.0 == node) {
                    forward.push(node);
                    placed.1 += 1;
                }
                forward.end_row();
            }
        });
        outcome.map_err(|error| match error.is_instance_of::<PyMemoryError>(self.objects.py()) {
            true => self.over_budget(),
            false => error,
        })
    }

    fn over_budget(&self) -> PyErr {
        ReclaimError::new_err(format!(
            "stopped after {} objects, and changed nothing: looking at them all needs more than {}, \
             which is half of the free RAM. Delete a large list or dict, then try again",
            self.objects.len(),
            ByteSize(self.budget_bytes as u64),
        ))
    }
}
