//! The object graph: who reaches which buffer. It knows no framework and no shell.

mod graph;
mod index;
mod inspect;
mod overlap;
mod ownership;
mod path;
pub mod raw;
pub mod reflect;
mod tree;
mod walk;

use fixedbitset::FixedBitSet;
use pyo3::prelude::*;

use graph::Adjacency;
pub use graph::Node;
pub use inspect::{Buffer, Findings, Inspector, Kind, Link, Marker, Pattern};
pub use ownership::{HolderId, Ownership, SetId};
pub use path::{branches, describe};
pub use tree::Tree;
pub use walk::Walk;

/// A finished walk. It keeps every object it saw alive, so drop it before collecting.
pub struct Heap<'py> {
    objects: raw::Objects<'py>,
    /// Nodes below this number are boundaries: no edge leads into them.
    boundaries: Node,
    forward: Adjacency,
    backward: Adjacency,
    reaches_buffer: FixedBitSet,
    has_kind: FixedBitSet,
    // Each of these is sorted by its first field.
    buffers: Vec<(Node, Buffer)>,
    kinds: Vec<(Node, Kind)>,
    links: Vec<(Node, Node, &'static Link)>,
    stack_references: Vec<Node>,
    natively_held: Vec<Node>,
}

impl<'py> Heap<'py> {
    pub fn py(&self) -> Python<'py> {
        self.objects.py()
    }

    pub fn len(&self) -> usize {
        self.objects.len()
    }

    pub fn object(&self, node: Node) -> &Bound<'py, PyAny> {
        self.objects.get(node)
    }

    pub fn node_of(&self, object: &Bound<'py, PyAny>) -> Option<Node> {
        self.objects.find(object)
    }

    pub fn children(&self, node: Node) -> &[Node] {
        self.forward.of(node)
    }

    pub fn parents(&self, node: Node) -> &[Node] {
        self.backward.of(node)
    }

    pub fn is_boundary(&self, node: Node) -> bool {
        node < self.boundaries
    }

    /// Whether any path leads from `node` to a buffer. Analyses skip the rest of the heap.
    pub fn matters(&self, node: Node) -> bool {
        self.reaches_buffer.contains(node as usize)
    }

    pub fn nodes_that_matter(&self) -> impl Iterator<Item = Node> + '_ {
        self.reaches_buffer.ones().map(|node| node as Node)
    }

    /// The nodes that matter among all that `from` reaches.
    pub fn reach(
        &self,
        from: impl IntoIterator<Item = Node>,
        enters: impl Fn(Node) -> bool,
    ) -> FixedBitSet {
        self.forward.reachable(from.into_iter(), |node| self.matters(node) && enters(node))
    }

    /// The objects that `from` does not reach, whether or not they matter.
    pub fn beyond(&self, from: impl Iterator<Item = Node>) -> Vec<&Bound<'py, PyAny>> {
        let reached = self.forward.reachable(from, |_| true);
        reached.zeroes().map(|node| self.object(node as Node)).collect()
    }

    /// Every buffer, once: one that lies inside another is an ordinary node that leads to it.
    pub fn buffers(&self) -> impl Iterator<Item = (Node, &Buffer)> {
        self.buffers.iter().map(|(node, buffer)| (*node, buffer))
    }

    pub fn buffer(&self, node: Node) -> Option<&Buffer> {
        if !self.has_kind.contains(node as usize) {
            return None;
        }
        let found = self.buffers.binary_search_by_key(&node, |entry| entry.0);
        found.ok().map(|at| &self.buffers[at].1)
    }

    /// The node's own buffer, or the one that it lies inside.
    pub fn enclosing_buffer(&self, node: Node) -> Option<&Buffer> {
        self.buffer(node).or_else(|| self.buffer(*self.children(node).last()?))
    }

    pub fn kind(&self, node: Node) -> Option<Kind> {
        if !self.has_kind.contains(node as usize) {
            return None;
        }
        let found = self.kinds.binary_search_by_key(&node, |entry| entry.0);
        found.ok().map(|at| self.kinds[at].1)
    }

    pub fn is(&self, node: Node, kind: Kind) -> bool {
        self.kind(node) == Some(kind)
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = Node> + '_ {
        self.kinds.iter().filter(move |entry| entry.1 == kind).map(|entry| entry.0)
    }

    /// The edges out of `node` that an inspector added.
    pub fn links(&self, node: Node) -> impl Iterator<Item = (Node, &'static Link)> + '_ {
        let first = self.links.partition_point(|link| link.0 < node);
        self.links[first..]
            .iter()
            .take_while(move |link| link.0 == node)
            .map(|link| (link.1, link.2))
    }

    pub fn linked(&self, node: Node, wanted: &Link) -> Option<Node> {
        self.links(node).find(|(_, link)| *link == wanted).map(|(child, _)| child)
    }

    /// How many edges into `node` stand for a reference that native code counts.
    pub fn native_references(&self, node: Node) -> usize {
        occurrences(&self.natively_held, node)
    }

    /// The object's reference count, less the walk's own, the stacks' and one for each edge into it.
    pub fn unseen_references(&self, node: Node) -> isize {
        let on_stacks = occurrences(&self.stack_references, node);
        raw::reference_count(self.object(node))
            - (1 + on_stacks + self.parents(node).len()) as isize
    }
}

fn occurrences(sorted: &[Node], node: Node) -> usize {
    sorted.partition_point(|&n| n <= node) - sorted.partition_point(|&n| n < node)
}
