//! The shortest paths from one holder to all it reaches, weighted by the bytes below each node.

use std::cmp::Reverse;
use std::ops::Range;

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::{Buffer, Heap, Node, Ownership};

/// Longer than any traceback, which is the longest path whose end is worth naming.
pub const LONGEST_SPINE: usize = 10_000;

/// Positions are in breadth-first order, so the children of one node lie together.
pub struct Tree {
    nodes: Vec<Node>,
    /// The position of each node's parent, plus one; zero for a root. Ascending.
    parents: Vec<u32>,
    bytes: Vec<u64>,
}

impl Tree {
    /// `weight` gives the bytes to count for each buffer.
    pub fn grow(
        heap: &Heap<'_>,
        ownership: &Ownership,
        roots: impl IntoIterator<Item = Node>,
        weight: impl Fn(Node, Buffer) -> u64,
    ) -> Self {
        let mut seen = FixedBitSet::with_capacity(heap.len());
        let mut nodes = Vec::from_iter(roots);
        nodes.retain(|&root| heap.reaches_buffer(root) && !seen.put(root as usize));
        let mut parents = vec![0; nodes.len()];
        let mut next = 0;
        while let Some(&node) = nodes.get(next) {
            next += 1;
            let fresh =
                |&&child: &&Node| ownership.enters(heap, child) && !seen.put(child as usize);
            nodes.extend(heap.children(node).iter().filter(fresh));
            parents.resize(nodes.len(), next as u32);
        }

        let own_bytes = |&node: &Node| heap.buffer(node).map_or(0, |buffer| weight(node, buffer));
        let mut bytes: Vec<u64> = nodes.iter().map(own_bytes).collect();
        for (at, &parent) in parents.iter().enumerate().rev().filter(|entry| *entry.1 > 0) {
            bytes[parent as usize - 1] += bytes[at];
        }
        Self { nodes, parents, bytes }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn bytes(&self, at: usize) -> u64 {
        self.bytes[at]
    }

    pub fn total_bytes(&self) -> u64 {
        self.bytes[self.roots()].iter().sum()
    }

    pub fn roots(&self) -> Range<usize> {
        self.with_parent(0)
    }

    /// Of a position that is not a root.
    pub fn parent(&self, at: usize) -> usize {
        self.parents[at] as usize - 1
    }

    pub fn children(&self, at: usize) -> Range<usize> {
        self.with_parent(at as u32 + 1)
    }

    pub fn heaviest(&self, among: Range<usize>) -> Option<usize> {
        among.rev().max_by_key(|&at| self.bytes[at]).filter(|&at| self.bytes[at] > 0)
    }

    /// Up to `count` children that have weight, the heaviest first.
    pub fn heaviest_few(&self, at: usize, count: usize) -> impl Iterator<Item = usize> + use<> {
        let weighty = self.children(at).filter(|&child| self.bytes[child] > 0);
        weighty.k_smallest_by_key(count, |&child| (Reverse(self.bytes[child]), child))
    }

    /// The positions from `at` towards a buffer, by the heaviest child each time.
    pub fn spine(&self, at: usize) -> impl Iterator<Item = usize> + '_ {
        std::iter::successors(Some(at), |&at| self.heaviest(self.children(at))).take(LONGEST_SPINE)
    }

    fn with_parent(&self, parent: u32) -> Range<usize> {
        self.parents.partition_point(|&p| p < parent)
            ..self.parents.partition_point(|&p| p <= parent)
    }
}
