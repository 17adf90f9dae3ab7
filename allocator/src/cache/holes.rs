//! An ordered set of holes. A short sorted list for each power of two beats a tree here.

use super::arena::BlockId;

/// Bytes, then the block. Ties go by ID, so placement does not depend on the driver's addresses.
pub type Hole = (usize, BlockId);

const BINS: usize = u64::BITS as usize;

pub struct Holes {
    bins: Box<[Vec<Hole>; BINS]>,
    /// A bit for each bin that is not empty.
    occupied: u64,
}

impl Default for Holes {
    fn default() -> Self {
        Self { bins: Box::new([const { Vec::new() }; BINS]), occupied: 0 }
    }
}

/// A bin ends with a power of two, so a segment of that size stays in it when first cut.
fn bin_of(bytes: usize) -> usize {
    ((bytes - 1) | 1).ilog2() as usize
}

impl Holes {
    pub fn insert(&mut self, hole: Hole) {
        let bin = &mut self.bins[bin_of(hole.0)];
        bin.insert(bin.partition_point(|&other| other < hole), hole);
        self.occupied |= 1 << bin_of(hole.0);
    }

    pub fn remove(&mut self, hole: Hole) {
        let bin = &mut self.bins[bin_of(hole.0)];
        bin.remove(bin.partition_point(|&other| other < hole));
        if bin.is_empty() {
            self.occupied &= !(1 << bin_of(hole.0));
        }
    }

    /// Cutting a small block from a large hole, or giving it back, seldom changes the order.
    #[inline]
    pub fn replace(&mut self, old: Hole, new: Hole) {
        let bin = &mut self.bins[bin_of(old.0)];
        let at = bin.partition_point(|&other| other < old);
        let keeps_its_place = bin_of(old.0) == bin_of(new.0)
            && bin[..at].last().is_none_or(|&before| before < new)
            && bin.get(at + 1).is_none_or(|&after| new < after);
        if keeps_its_place {
            bin[at] = new;
        } else {
            self.remove(old);
            self.insert(new);
        }
    }

    /// The smallest hole of at least `bytes`, which is not 0, that is `acceptable`.
    #[inline]
    pub fn find(&self, bytes: usize, acceptable: impl Fn(BlockId) -> bool) -> Option<Hole> {
        let mut ahead = self.occupied & u64::MAX << bin_of(bytes);
        while let Some(bin) = self.bins.get(ahead.trailing_zeros() as usize) {
            let fitting = &bin[bin.partition_point(|hole| hole.0 < bytes)..];
            if let Some(&hole) = fitting.iter().find(|hole| acceptable(hole.1)) {
                return Some(hole);
            }
            ahead &= ahead - 1;
        }
        None
    }

    /// Smallest first.
    pub fn iter(&self) -> impl Iterator<Item = Hole> {
        self.bins.iter().flatten().copied()
    }
}
