//! What other threads could touch while memory is being changed.

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::{HeapHooks, Holder, Survey};
use crate::base::{Role, imported, registry};
use crate::heap::Node;

/// The threads that are likely to use a buffer, which are a reason to leave it alone. One that
/// finds it some other way is kept out by `offload::Exclusive`.
pub struct ThreadReach<'a>(Vec<(&'a str, FixedBitSet)>);

impl Survey<'_> {
    /// A waiting thread counts if it would wake to find its data on another device.
    pub fn threads_that_may_touch(&self, also_waiting: bool) -> ThreadReach<'_> {
        let is_a_risk = |role| matches!(role, Role::Thread { busy } if busy || also_waiting);
        let threads = self.holders.iter().filter(|holder| is_a_risk(holder.role));
        ThreadReach(threads.map(|thread| (thread.name.as_str(), self.touched_by(thread))).collect())
    }

    /// Whether another thread may be in the middle of a framework call. One that has no tensor
    /// and names no framework, such as a logger's, is not.
    pub fn has_busy_thread(&self) -> bool {
        let py = self.heap.py();
        let modules = registry::active::<dyn HeapHooks>(py)
            .filter_map(|framework| {
                self.heap.node_of(imported(py, framework.provider.module?)?.as_any())
            })
            .collect_vec();
        let mut busy = self.holders.iter().filter(|it| it.role == Role::Thread { busy: true });
        busy.any(|thread| {
            starts(thread).any(|node| modules.contains(&node))
                || self.touched_by(thread).ones().any(|node| self.heap.reaches_buffer(node as Node))
        })
    }

    fn touched_by(&self, thread: &Holder<'_>) -> FixedBitSet {
        self.reach_by_name(starts(thread))
    }
}

fn starts<'a>(thread: &'a Holder<'_>) -> impl Iterator<Item = Node> + 'a {
    thread.nodes().chain(thread.mentions.iter().copied())
}

impl ThreadReach<'_> {
    pub fn obstacle(&self, buffer: Node) -> Option<String> {
        let (thread, _) = self.0.iter().find(|(_, reach)| reach.contains(buffer as usize))?;
        Some(format!("{thread} may be using it; stop that thread first"))
    }
}
