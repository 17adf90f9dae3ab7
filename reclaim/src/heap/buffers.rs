//! The buffers that a walk found, with the memory that several of them cover counted once.

use std::cmp::Reverse;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use vramreclaim_allocator::ledger;

use super::{Buffer, Node, Residence, Resident};
use crate::base::{Offload, Place};

const BLOCK_NODES: Node = 16;

/// A [`Buffer`] and its node, in 24 bytes.
struct Entry {
    address: usize,
    bytes: u64,
    node: Node,
    borrowed: bool,
    whereabouts: u16,
}

impl Entry {
    fn end(&self) -> u64 {
        self.address as u64 + self.bytes
    }
}

#[derive(Default)]
pub struct Buffers {
    /// In the order of their nodes.
    entries: Vec<Entry>,
    /// For each block of nodes, the position of the first entry that is not before it.
    firsts: Vec<u32>,
    whereabouts: IndexSet<(Place, Option<Offload>), FxBuildHasher>,
    /// Of the buffers that are not wholly resident.
    resident: FxHashMap<Node, Resident>,
}

impl Buffers {
    /// `node` must be above all those pushed before.
    pub fn push(&mut self, node: Node, buffer: Buffer) {
        let Buffer { place, address, bytes, borrowed, offload, .. } = buffer;
        let whereabouts = self.whereabouts.insert_full((place, offload)).0 as u16;
        self.entries.push(Entry { address, bytes, node, borrowed, whereabouts });
    }

    /// Finds nothing before `merge_overlaps`.
    pub fn get(&self, node: Node) -> Option<Buffer> {
        let near = &self.entries[*self.firsts.get((node / BLOCK_NODES) as usize)? as usize..];
        let entry = near.iter().find(|entry| entry.node >= node)?;
        (entry.node == node).then(|| self.unpack(entry))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Node, Buffer)> + '_ {
        self.entries.iter().map(|entry| (entry.node, self.unpack(entry)))
    }

    fn unpack(&self, &Entry { address, bytes, node, borrowed, whereabouts }: &Entry) -> Buffer {
        let (place, offload) = self.whereabouts[usize::from(whereabouts)];
        let resident = self.resident.get(&node).copied();
        Buffer { place, address, bytes, borrowed, offload, resident }
    }

    /// Finds the pages that are paged out, or were never touched.
    pub fn measure(&mut self) {
        let (residence, has_host_segments) = (Residence::now(), ledger::host_bytes() > 0);
        let measured = self.iter().filter_map(|(node, buffer)| {
            if has_host_segments && buffer.place.is_gpu() {
                let paged_out_bytes = ledger::residency(buffer.range()).host_bytes as u64;
                let resident_bytes = buffer.bytes - paged_out_bytes;
                return (paged_out_bytes > 0)
                    .then_some((node, Resident { resident_bytes, paged_out_bytes }));
            }
            if buffer.place != Place::Host
                || buffer.address == 0
                || buffer.offload == Some(Offload::Spilled)
            {
                return None;
            }
            let may_be_a_file = buffer.borrowed || buffer.offload.is_some();
            let resident = residence.of(buffer.range(), may_be_a_file);
            (resident != Resident::in_ram(buffer.bytes)).then_some((node, resident))
        });
        self.resident = measured.collect();
    }

    /// Removes each buffer that lies inside another, as after DLPack or `from_numpy`, and returns
    /// those as `(inner, outer)` pairs.
    ///
    /// A borrowed buffer that no root reaches, and that has others inside it, is removed in their
    /// favour. It is a mapped checkpoint, say, which only its slices keep.
    pub fn merge_overlaps(&mut self, is_rooted: impl Fn(Node) -> bool) -> Vec<(Node, Node)> {
        let mut located: Vec<_> =
            self.entries.iter_mut().filter(|entry| entry.address != 0).collect();
        // CUDA and the host share one address space, so the place does not matter.
        located.sort_unstable_by_key(|entry| (entry.address, Reverse(entry.bytes), entry.borrowed));

        for next in 1..located.len() {
            let encloses = located[next].end() <= located[next - 1].end();
            let entry = &mut *located[next - 1];
            if encloses && entry.borrowed && !is_rooted(entry.node) {
                entry.bytes = 0;
            }
        }
        located.retain(|entry| entry.bytes > 0);

        let mut enclosed = Vec::new();
        let mut covering: Option<(Node, u64)> = None;
        for entry in located {
            let end = entry.end();
            match covering {
                Some((outer, outer_end)) if end <= outer_end => {
                    enclosed.push((entry.node, outer));
                    entry.bytes = 0;
                }
                _ => {
                    // Of two windows that overlap in part, the second counts only what it adds.
                    entry.bytes =
                        end - covering.map_or(0, |outer| outer.1).max(entry.address as u64);
                    covering = Some((entry.node, end));
                }
            }
        }
        self.entries.retain(|entry| entry.bytes > 0);
        for (at, entry) in (0..).zip(&self.entries) {
            self.firsts.resize((entry.node / BLOCK_NODES) as usize + 1, at);
        }
        enclosed
    }
}
