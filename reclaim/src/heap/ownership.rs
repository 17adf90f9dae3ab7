//! Labels each node with the set of holders that reach it.
//!
//! Strongly connected components are labelled in topological order (Kosaraju), so each edge is
//! read twice whatever the shape of the heap. A component with a single incoming set inherits it
//! without looking inside.

use fixedbitset::FixedBitSet;
use pyo3::PyResult;
use rustc_hash::FxHashMap;

use super::holder_sets::{HolderId, HolderSets, NO_ONE, SetId};
use super::{Heap, Node};

pub struct Ownership {
    pub sets: HolderSets,
    set_of: Vec<SetId>,
    /// Nodes that belong to the holders that start at them, whoever else points there.
    private: FixedBitSet,
}

impl Ownership {
    pub fn new(
        heap: &Heap<'_>,
        entries: impl Iterator<Item = (Node, HolderId)>,
        private: FixedBitSet,
    ) -> PyResult<Self> {
        let mut starts: FxHashMap<Node, Vec<HolderId>> = FxHashMap::default();
        for (node, holder) in entries.filter(|&(node, _)| heap.reaches_buffer(node)) {
            starts.entry(node).or_default().push(holder);
        }
        let mut this = Self { sets: HolderSets::new(), set_of: vec![NO_ONE; heap.len()], private };
        let (order, mut unlabelled) = this.postorder(heap, starts.keys().copied());

        let (mut members, mut inherited, mut own) = (Vec::new(), Vec::new(), Vec::new());
        for &first in order.iter().rev() {
            if !unlabelled.contains(first as usize) {
                continue;
            }
            unlabelled.remove(first as usize);
            members.push(first);
            let mut next = 0;
            while let Some(&node) = members.get(next) {
                next += 1;
                own.extend(starts.get(&node).into_iter().flatten());
                for &parent in
                    heap.parents(node).iter().filter(|_| !this.private.contains(node as usize))
                {
                    let set = this.set_of[parent as usize];
                    if unlabelled.contains(parent as usize) {
                        unlabelled.remove(parent as usize);
                        members.push(parent);
                    } else if set != NO_ONE && inherited.last() != Some(&set) {
                        inherited.push(set);
                    }
                }
            }
            let set = this.sets.union(&inherited, &own);
            heap.require_room(this.sets.bytes())?;
            members.drain(..).for_each(|node| this.set_of[node as usize] = set);
            inherited.clear();
            own.clear();
        }
        Ok(this)
    }

    /// Gives `holder` all that `from` reaches and no one holds yet.
    pub fn claim_rest(
        &mut self,
        heap: &Heap<'_>,
        from: impl Iterator<Item = Node>,
        holder: HolderId,
    ) {
        let set = self.sets.union(&[], &[holder]);
        let mut pending: Vec<Node> = from.collect();
        while let Some(node) = pending.pop() {
            if self.set_of[node as usize] == NO_ONE {
                self.set_of[node as usize] = set;
                pending
                    .extend(heap.children(node).iter().filter(|&&child| self.enters(heap, child)));
            }
        }
    }

    /// In ascending order. Empty for a node that leads to no buffer.
    pub fn holders(&self, node: Node) -> Vec<HolderId> {
        self.sets.members(self.set(node))
    }

    pub fn is_held(&self, node: Node) -> bool {
        self.set(node) != NO_ONE
    }

    /// Tells for any node, in constant time, whether one of its holders passes `test`.
    pub fn any_holder<T: Fn(HolderId) -> bool>(
        &self,
        test: T,
    ) -> impl Fn(Node) -> bool + use<'_, T> {
        let by_set = self.sets.fold(false, test, |a, b| a || b);
        move |node| by_set[self.set(node) as usize]
    }

    /// Likewise, whether all of them do.
    pub fn every_holder<T: Fn(HolderId) -> bool>(
        &self,
        test: T,
    ) -> impl Fn(Node) -> bool + use<'_, T> {
        let by_set = self.sets.fold(true, test, |a, b| a && b);
        move |node| by_set[self.set(node) as usize]
    }

    /// The bytes given for each node, summed by the node's set.
    pub fn by_set(&self, bytes: impl Iterator<Item = (Node, u64)>) -> Vec<u64> {
        let mut sums = vec![0; self.sets.len()];
        bytes.for_each(|(node, bytes)| sums[self.set(node) as usize] += bytes);
        sums
    }

    pub fn set(&self, node: Node) -> SetId {
        self.set_of[node as usize]
    }

    /// Whether a holder's reach goes on along an edge into `node`.
    pub fn enters(&self, heap: &Heap<'_>, node: Node) -> bool {
        heap.reaches_buffer(node) && !self.private.contains(node as usize)
    }

    fn postorder(
        &self,
        heap: &Heap<'_>,
        roots: impl Iterator<Item = Node>,
    ) -> (Vec<Node>, FixedBitSet) {
        let mut seen = FixedBitSet::with_capacity(heap.len());
        let mut order = Vec::new();
        let mut stack: Vec<(Node, u32)> = Vec::new();
        for root in roots {
            if !seen.put(root as usize) {
                stack.push((root, 0));
            }
            while let Some((node, next)) = stack.last_mut() {
                let Some(&child) = heap.children(*node).get(*next as usize) else {
                    order.push(*node);
                    stack.pop();
                    continue;
                };
                *next += 1;
                if self.enters(heap, child) && !seen.put(child as usize) {
                    stack.push((child, 0));
                }
            }
        }
        (order, seen)
    }
}
