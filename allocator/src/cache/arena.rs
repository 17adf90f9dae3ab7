//! Placement: best fit over segments, with splitting and merging. Integers only.
//!
//! Taking and returning a block cost a search and a shift among the holes of about its size, plus
//! one step for each hole that `take` passes over because its segment is too large.

use slab::Slab;

use super::holes::Holes;

pub type BlockId = usize;

#[derive(Clone, Copy)]
struct Block {
    address: usize,
    bytes: usize,
    segment_bytes: usize,
    is_hole: bool,
    /// Its neighbours in the same segment.
    before: Option<BlockId>,
    after: Option<BlockId>,
}

/// A segment with nothing in it.
#[derive(Clone, Copy)]
pub struct Idle {
    pub bytes: usize,
    pub address: usize,
    block: BlockId,
}

#[derive(Default)]
pub struct Arena {
    blocks: Slab<Block>,
    holes: Holes,
}

impl Arena {
    pub fn add_segment(&mut self, address: usize, bytes: usize) {
        let block = Block {
            address,
            bytes,
            segment_bytes: bytes,
            is_hole: true,
            before: None,
            after: None,
        };
        self.holes.insert((bytes, self.blocks.insert(block)));
    }

    /// Takes `bytes` from the smallest hole that fits, in a segment of at most `largest_segment`.
    #[inline]
    pub fn take(&mut self, bytes: usize, largest_segment: usize) -> Option<(BlockId, usize)> {
        let acceptable = |id: BlockId| self.blocks[id].segment_bytes <= largest_segment;
        let (hole_bytes, id) = self.holes.find(bytes, acceptable)?;
        let hole = self.blocks[id];
        if hole_bytes == bytes {
            self.holes.remove((hole_bytes, id));
            self.blocks[id].is_hole = false;
            return Some((id, hole.address));
        }
        let taken = self.blocks.insert(Block { bytes, is_hole: false, after: Some(id), ..hole });
        if let Some(before) = hole.before {
            self.blocks[before].after = Some(taken);
        }
        let (address, bytes) = (hole.address + bytes, hole_bytes - bytes);
        self.blocks[id] = Block { address, bytes, before: Some(taken), ..hole };
        self.holes.replace((hole_bytes, id), (bytes, id));
        Some((taken, hole.address))
    }

    pub fn put_back(&mut self, id: BlockId) {
        let Block { before, after, .. } = self.blocks[id];
        let hole = |id: Option<BlockId>| {
            id.filter(|&id| self.blocks[id].is_hole).map(|id| (self.blocks[id].bytes, id))
        };
        match (hole(before), hole(after)) {
            (None, None) => {
                self.blocks[id].is_hole = true;
                self.holes.insert((self.blocks[id].bytes, id));
            }
            (Some(neighbour), None) | (None, Some(neighbour)) => {
                let bytes = self.absorb(neighbour.1, id);
                self.holes.replace(neighbour, (bytes, neighbour.1));
            }
            (Some(before), Some(after)) => {
                self.holes.remove(after);
                self.absorb(before.1, id);
                let bytes = self.absorb(before.1, after.1);
                self.holes.replace(before, (bytes, before.1));
            }
        }
    }

    pub fn idle_segments(&self) -> impl Iterator<Item = Idle> {
        self.holes.iter().filter_map(|(bytes, block)| {
            let Block { address, segment_bytes, .. } = self.blocks[block];
            (bytes == segment_bytes).then_some(Idle { bytes, address, block })
        })
    }

    pub fn remove_segment(&mut self, segment: Idle) {
        self.holes.remove((segment.bytes, segment.block));
        self.blocks.remove(segment.block);
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Merges a neighbour into `id`, and returns the size of the two.
    #[inline]
    fn absorb(&mut self, id: BlockId, neighbour: BlockId) -> usize {
        let gone = self.blocks.remove(neighbour);
        if let Some(before) = gone.before {
            self.blocks[before].after = gone.after;
        }
        if let Some(after) = gone.after {
            self.blocks[after].before = gone.before;
        }
        let block = &mut self.blocks[id];
        block.address = block.address.min(gone.address);
        block.bytes += gone.bytes;
        block.bytes
    }

    /// Asserts that blocks tile their segments, and returns the bytes in all and in holes.
    #[cfg(test)]
    pub fn check_invariants(&self) -> (usize, usize) {
        let holes: Vec<_> = self.holes.iter().collect();
        assert!(holes.is_sorted());
        for (id, block) in &self.blocks {
            assert_eq!(block.is_hole, holes.binary_search(&(block.bytes, id)).is_ok());
            if let Some(after) = block.after.map(|after| self.blocks[after]) {
                assert_eq!((after.before, after.address), (Some(id), block.address + block.bytes));
                assert!(!(block.is_hole && after.is_hole), "neighbouring holes are merged");
            }
            if block.before.is_none() {
                let chain =
                    std::iter::successors(Some(block), |block| self.blocks.get(block.after?));
                assert_eq!(chain.map(|block| block.bytes).sum::<usize>(), block.segment_bytes);
            }
        }
        let all = self.blocks.iter().map(|(_, block)| block.bytes).sum();
        (all, self.holes.iter().map(|(bytes, _)| bytes).sum())
    }
}
