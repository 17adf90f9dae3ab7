//! The references that a call's own arguments add to the objects that were passed.

use itertools::Itertools;
use pyo3::PyResult;

use crate::heap::{Heap, Node};
use crate::notebook::{OtherThreads, Target};

/// On the caller's value stack and in tuples of arguments, where no walk sees them.
const MOST_REFERENCES_OF_AN_ARGUMENT: isize = 3;

pub struct Passed {
    /// Sorted, with a node once for each time that it was passed.
    nodes: Vec<Node>,
    /// Their number varies, so they cannot be told from that of a thread at work on the object.
    beside_user_threads: bool,
}

impl Passed {
    pub fn new<'py>(heap: &Heap<'py>, targets: &[Target<'py>]) -> PyResult<Self> {
        let passed = targets.iter().filter(|target| target.passed_itself);
        Ok(Self {
            nodes: passed.filter_map(|target| heap.node_of(&target.object)).sorted().collect(),
            beside_user_threads: OtherThreads::now(heap.py())? == OtherThreads::Users,
        })
    }

    /// Why `unseen` references to the node are too many, if they are. `otherwise` is the usual cause.
    pub fn obstacle(
        &self,
        node: Node,
        unseen: isize,
        otherwise: &'static str,
    ) -> Option<&'static str> {
        let times = self.nodes.partition_point(|&it| it <= node)
            - self.nodes.partition_point(|&it| it < node);
        if times > 0 && unseen > 0 && self.beside_user_threads {
            return Some(
                "other threads are running, and this call's argument hides whether they use it; pass its name in quotes",
            );
        }
        (unseen > times as isize * MOST_REFERENCES_OF_AN_ARGUMENT).then_some(otherwise)
    }
}
