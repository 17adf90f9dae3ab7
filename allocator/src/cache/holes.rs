//! An ordered set of holes. A short sorted list for each power of two beats a tree here.

use super::arena::BlockId;

/// Bytes, then the block. Ties go by ID, so placement does not depend on the driver's addresses.
pub type Hole = (usize, BlockId);

pub struct Holes {
    bins: Vec<Vec<Hole>>,
    /// A bit for each bin that is not empty.
    occupied: u64,
}

impl Default for Holes {
    fn default() -> Self {
        Self { bins: vec![Vec::new(); u64::BITS as usize], occupied: 0 }
    }
}

impl Holes {
    pub fn insert(&mut self, hole: Hole) {
        let index = hole.0.ilog2();
        let bin = &mut self.bins[index as usize];
        bin.insert(bin.partition_point(|&other| other < hole), hole);
        self.occupied |= 1 << index;
    }

    pub fn remove(&mut self, hole: Hole) {
        let index = hole.0.ilog2();
        let bin = &mut self.bins[index as usize];
        bin.remove(bin.partition_point(|&other| other < hole));
        if bin.is_empty() {
            self.occupied &= !(1 << index);
        }
    }

    /// The holes of at least `bytes`, which is not 0, smallest first.
    pub fn at_least(&self, bytes: usize) -> impl Iterator<Item = Hole> {
        let mut ahead = self.occupied & u64::MAX << bytes.ilog2();
        let bins = std::iter::from_fn(move || {
            let bin = self.bins.get(ahead.trailing_zeros() as usize)?;
            ahead &= ahead - 1;
            Some(bin)
        });
        bins.flat_map(move |bin| &bin[bin.partition_point(|hole| hole.0 < bytes)..]).copied()
    }
}
