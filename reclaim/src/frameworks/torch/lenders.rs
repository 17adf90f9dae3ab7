//! The Python buffers that a tensor may have been made on, as by `torch.frombuffer`. Torch does not
//! tell such a tensor from one that `torch.load` made, so only the addresses show it.

use std::ops::Range;

use itertools::Itertools;

use crate::frameworks::python::RAW_BUFFER;
use crate::heap::reflect::class_name;
use crate::heap::{Heap, Node, raw};

/// In ascending order, and none inside another.
pub struct Lenders(Vec<(Range<usize>, Node)>);

impl Lenders {
    pub fn of(heap: &Heap<'_>) -> Self {
        let ranges = heap
            .all(RAW_BUFFER)
            .filter_map(|node| Some((raw::exported_range(heap.object(node))?, node)));
        let merged = ranges.sorted_by_key(|(range, _)| range.start).coalesce(|first, second| {
            match second.0.start < first.0.end {
                true => Ok((first.0.start..first.0.end.max(second.0.end), first.1)),
                false => Err((first, second)),
            }
        });
        Self(merged.collect())
    }

    /// The class of the buffer that `address` lies in.
    pub fn class_at(&self, heap: &Heap<'_>, address: usize) -> Option<String> {
        let (range, node) =
            self.0.get(self.0.partition_point(|(range, _)| range.end <= address))?;
        range.contains(&address).then(|| class_name(heap.object(*node)))
    }
}
