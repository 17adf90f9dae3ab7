//! Counts once the memory that several buffers cover, as after DLPack or `from_numpy`.

use std::cmp::Reverse;

use super::{Buffer, Node};

/// Removes each buffer that lies inside another, and returns those as `(inner, outer)` pairs.
///
/// A borrowed buffer that no root reaches, and that has others inside it, is removed in their
/// favour. It is a mapped checkpoint, say, which only its slices keep.
pub fn merge(
    buffers: &mut Vec<(Node, Buffer)>,
    is_rooted: impl Fn(Node) -> bool,
) -> Vec<(Node, Node)> {
    let end = |buffer: &Buffer| buffer.address as u64 + buffer.bytes;
    let mut located: Vec<_> =
        buffers.iter_mut().filter(|(_, buffer)| buffer.address != 0).collect();
    // CUDA and the host share one address space, so the place does not matter.
    located.sort_unstable_by_key(|(_, buffer)| {
        (buffer.address, Reverse(buffer.bytes), buffer.borrowed)
    });

    for next in 1..located.len() {
        let encloses = end(&located[next].1) <= end(&located[next - 1].1);
        let (node, buffer) = &mut *located[next - 1];
        if encloses && buffer.borrowed && !is_rooted(*node) {
            buffer.bytes = 0;
        }
    }
    located.retain(|(_, buffer)| buffer.bytes > 0);

    let mut enclosed = Vec::new();
    let mut covering: Option<(Node, u64)> = None;
    for (node, buffer) in located {
        match covering {
            Some((outer, outer_end)) if end(buffer) <= outer_end => {
                enclosed.push((*node, outer));
                buffer.bytes = 0;
            }
            _ => {
                // Of two windows that overlap in part, the second counts only what it adds.
                let own_end = end(buffer);
                buffer.bytes =
                    own_end - covering.map_or(0, |outer| outer.1).max(buffer.address as u64);
                covering = Some((*node, own_end));
            }
        }
    }
    buffers.retain(|(_, buffer)| buffer.bytes > 0);
    enclosed
}
