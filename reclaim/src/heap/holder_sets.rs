//! Sets of holders, interned. A large set is kept as the union of earlier ones, so that a chain of
//! variables, each holding the one before, takes linear space and not quadratic.

use fixedbitset::FixedBitSet;
use indexmap::IndexSet;
use itertools::Itertools;
use rustc_hash::FxBuildHasher;

pub type HolderId = u32;
pub type SetId = u32;
pub const NO_ONE: SetId = 0;

/// A set with up to this many members lists them, so that equal sets get one number.
const LISTED_MEMBERS: usize = 32;
/// The set itself, its entry in the table, and the analyses' values for it.
const BYTES_PER_SET: usize = 128;

#[derive(Default, PartialEq, Eq, Hash)]
struct Set {
    listed: Box<[HolderId]>,
    /// Each has a lower number than this set. Sorted.
    subsets: Box<[SetId]>,
}

pub struct HolderSets {
    sets: IndexSet<Set, FxBuildHasher>,
    bytes: usize,
}

impl HolderSets {
    pub fn new() -> Self {
        Self { sets: IndexSet::from_iter([Set::default()]), bytes: 0 }
    }

    pub fn len(&self) -> usize {
        self.sets.len()
    }

    /// Roughly the memory that the sets take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn union(&mut self, sets: &[SetId], more: &[HolderId]) -> SetId {
        if let (&[only], []) = (sets, more) {
            return only;
        }
        let mut subsets = sets.iter().copied().sorted_unstable().dedup().collect_vec();
        if let Some(&last) = subsets.last() {
            subsets.retain(|subset| self.get(last).subsets.binary_search(subset).is_err());
        }
        let is_listed = |&set: &SetId| {
            self.get(set).subsets.is_empty() && self.get(set).listed.len() <= LISTED_MEMBERS
        };
        let mut listed = more.to_vec();
        if subsets.iter().all(is_listed) {
            listed.extend(subsets.drain(..).flat_map(|set| &self.get(set).listed));
        } else if let (&[only], []) = (subsets.as_slice(), more) {
            return only;
        }
        let listed = listed.into_iter().sorted_unstable().dedup().collect();
        let set = Set { listed, subsets: subsets.into() };
        let bytes = BYTES_PER_SET + size_of_val(&*set.listed) + size_of_val(&*set.subsets);
        let (id, is_new) = self.sets.insert_full(set);
        self.bytes += if is_new { bytes } else { 0 };
        id as SetId
    }

    /// In ascending order. It takes time for each member, so ask about many sets with `fold`.
    pub fn members(&self, set: SetId) -> Vec<HolderId> {
        match self.get(set) {
            Set { listed, subsets } if subsets.is_empty() => listed.to_vec(),
            _ => self.members_of_any([set]),
        }
    }

    pub fn members_of_any(&self, sets: impl IntoIterator<Item = SetId>) -> Vec<HolderId> {
        let (mut seen, mut members) = (FixedBitSet::with_capacity(self.len()), Vec::new());
        let mut pending = sets.into_iter().collect_vec();
        while let Some(set) = pending.pop() {
            if !seen.put(set as usize) {
                members.extend(&self.get(set).listed);
                pending.extend(&self.get(set).subsets);
            }
        }
        members.into_iter().sorted_unstable().dedup().collect()
    }

    /// For each set, the values of its members merged. A member may be merged in more than once.
    pub fn fold<T: Copy>(
        &self,
        empty: T,
        value: impl Fn(HolderId) -> T,
        merge: impl Fn(T, T) -> T,
    ) -> Vec<T> {
        let mut folded = Vec::with_capacity(self.len());
        for Set { listed, subsets } in &self.sets {
            let inherited = subsets.iter().map(|&subset| folded[subset as usize]);
            let merged = listed.iter().map(|&id| value(id)).chain(inherited).fold(empty, &merge);
            folded.push(merged);
        }
        folded
    }

    /// For each of `holders` holders, the sum of the weights of the sets that it is in.
    pub fn totals(&self, holders: usize, mut weights: Vec<u64>) -> Vec<u64> {
        let (mut totals, is_disjoint) = (vec![0; holders], self.disjoint_unions());
        let mut overlapping = Vec::new();
        for (at, set) in self.sets.iter().enumerate().rev() {
            let weight = weights[at];
            if is_disjoint[at] {
                set.listed.iter().for_each(|&id| totals[id as usize] += weight);
                set.subsets.iter().for_each(|&subset| weights[subset as usize] += weight);
            } else if weight > 0 {
                overlapping.push((at, weight));
            }
        }
        // Where subsets may overlap, the members are found for 64 holders at a time.
        let members = self.members_of_any(overlapping.iter().map(|&(set, _)| set as SetId));
        let mut bits = vec![0u64; holders];
        for block in members.chunks(u64::BITS as usize) {
            (0..).zip(block).for_each(|(bit, &id)| bits[id as usize] = 1 << bit);
            let masks = self.fold(0, |id| bits[id as usize], |a, b| a | b);
            let by_mask = overlapping.iter().map(|&(set, weight)| (masks[set], weight));
            let join = |a: (u64, u64), b: (u64, u64)| {
                if a.0 == b.0 { Ok((a.0, a.1 + b.1)) } else { Err((a, b)) }
            };
            for (mask, weight) in by_mask.coalesce(join) {
                let inside = block.iter().filter(|&&id| mask & bits[id as usize] != 0);
                inside.for_each(|&id| totals[id as usize] += weight);
            }
            block.iter().for_each(|&id| bits[id as usize] = 0);
        }
        totals
    }

    /// For each set, whether its parts span separate ranges of holders, and so have none in common.
    fn disjoint_unions(&self) -> Vec<bool> {
        let spans =
            self.fold((HolderId::MAX, 0), |id| (id, id), |a, b| (a.0.min(b.0), a.1.max(b.1)));
        let is_disjoint = |Set { listed, subsets }: &Set| {
            let parts = listed.iter().map(|&id| (id, id));
            let parts = parts.chain(subsets.iter().map(|&subset| spans[subset as usize]));
            subsets.is_empty() || parts.sorted_unstable().tuple_windows().all(|(a, b)| a.1 < b.0)
        };
        self.sets.iter().map(is_disjoint).collect()
    }

    fn get(&self, set: SetId) -> &Set {
        &self.sets[set as usize]
    }
}
