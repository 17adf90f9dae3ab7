//! What other threads could touch while memory is being changed.

use fixedbitset::FixedBitSet;

use itertools::Itertools;

use super::Survey;
use crate::frameworks;
use crate::heap::Node;
use crate::heap::reflect::imported;
use crate::notebook::Role;

pub struct ThreadReach<'a>(Vec<(&'a str, FixedBitSet)>);

impl Survey<'_> {
    /// Waiting threads count if the change lets go of the GIL, as they may wake and write.
    pub fn threads_that_may_touch(&self, also_waiting: bool) -> ThreadReach<'_> {
        let is_a_risk = |role| matches!(role, Role::Thread { busy } if busy || also_waiting);
        let threads = self.holders.iter().filter(|holder| is_a_risk(holder.role));
        ThreadReach(
            threads
                .map(|thread| {
                    (
                        thread.name.as_str(),
                        self.reach(thread.nodes().chain(thread.mentions.iter().copied())),
                    )
                })
                .collect(),
        )
    }

    /// Whether another thread may be in the middle of a framework call. One that has no tensor
    /// and names no framework, such as a logger's, is not.
    pub fn has_busy_thread(&self) -> bool {
        let py = self.heap.py();
        let modules = frameworks::active(py)
            .filter_map(|framework| self.heap.node_of(imported(py, framework.module())?.as_any()))
            .collect_vec();
        let busy = self.holders.iter().filter(|holder| holder.role == Role::Thread { busy: true });
        let mut touched =
            busy.flat_map(|thread| thread.nodes().chain(thread.mentions.iter().copied()));
        touched.any(|node| {
            if self.heap.is_boundary(node) {
                modules.contains(&node)
            } else {
                self.heap.matters(node)
            }
        })
    }
}

impl ThreadReach<'_> {
    pub fn obstacle(&self, buffer: Node) -> Option<String> {
        let (thread, _) = self.0.iter().find(|(_, reach)| reach.contains(buffer as usize))?;
        Some(format!("{thread} may be using it; stop that thread first"))
    }
}
