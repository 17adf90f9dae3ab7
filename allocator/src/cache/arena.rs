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
    pub fn take(&mut self, bytes: usize, largest_segment: usize) -> Option<(BlockId, usize)> {
        let fitting = self.holes.at_least(bytes);
        let (hole_bytes, id) = fitting
            .take_while(|&(hole_bytes, _)| hole_bytes <= largest_segment)
            .find(|&(_, id)| self.blocks[id].segment_bytes <= largest_segment)?;
        self.holes.remove((hole_bytes, id));
        let hole = self.blocks[id];
        if hole_bytes > bytes {
            let rest = Block {
                address: hole.address + bytes,
                bytes: hole_bytes - bytes,
                before: Some(id),
                ..hole
            };
            let rest_id = self.blocks.insert(rest);
            self.holes.insert((rest.bytes, rest_id));
            self.link(id, Some(rest_id));
            self.link(rest_id, hole.after);
        }
        let block = &mut self.blocks[id];
        (block.bytes, block.is_hole) = (bytes, false);
        Some((id, block.address))
    }

    pub fn put_back(&mut self, mut id: BlockId) {
        let Block { before, after, .. } = self.blocks[id];
        if let Some(after) = self.claim_if_hole(after) {
            self.merge(id, after);
        }
        if let Some(before) = self.claim_if_hole(before) {
            self.merge(before, id);
            id = before;
        }
        self.blocks[id].is_hole = true;
        self.holes.insert((self.blocks[id].bytes, id));
    }

    pub fn idle_segments(&self) -> impl Iterator<Item = Idle> {
        self.holes.at_least(1).filter_map(|(bytes, block)| {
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

    fn claim_if_hole(&mut self, id: Option<BlockId>) -> Option<BlockId> {
        let id = id.filter(|&id| self.blocks[id].is_hole)?;
        self.holes.remove((self.blocks[id].bytes, id));
        Some(id)
    }

    fn merge(&mut self, first: BlockId, second: BlockId) {
        let second = self.blocks.remove(second);
        self.blocks[first].bytes += second.bytes;
        self.link(first, second.after);
    }

    fn link(&mut self, first: BlockId, second: Option<BlockId>) {
        self.blocks[first].after = second;
        if let Some(second) = second {
            self.blocks[second].before = Some(first);
        }
    }

    /// Asserts that blocks tile their segments, and returns the bytes in all and in holes.
    #[cfg(test)]
    pub fn check_invariants(&self) -> (usize, usize) {
        let holes: Vec<_> = self.holes.at_least(1).collect();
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
        (all, self.holes.at_least(1).map(|(bytes, _)| bytes).sum())
    }
}
