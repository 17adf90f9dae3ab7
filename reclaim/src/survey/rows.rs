//! Turns a survey into rows of names and numbers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::{HeapHooks, HolderHooks, Survey};
use crate::base::{MIB, Notes, Place, Role, ask, registry};
use crate::heap::{HolderId, Kind, Node, Tree, branches, describe};
use crate::report::{Branch, HolderRow, Share};

/// Each path costs a search from its holder, so only the largest holders get one.
const ROWS_WITH_PATHS: usize = 20;
const LISTED_SHARERS: usize = 8;

/// A survey's holders, seen as they will be once some are gone.
pub struct Listing<'a, 'py> {
    survey: &'a Survey<'py>,
    counts: &'a dyn Fn(Node) -> bool,
    /// By holder, whether it is listed.
    remains: Vec<bool>,
    /// In each place, the bytes that exactly each set of holders reaches.
    by_set: BTreeMap<Place, Vec<u64>>,
}

/// How many of a set's holders remain.
#[derive(Clone, Copy)]
enum Remaining {
    None,
    One(HolderId),
    Several,
}

impl<'a, 'py> Listing<'a, 'py> {
    pub fn new(
        survey: &'a Survey<'py>,
        counts: &'a dyn Fn(Node) -> bool,
        remains: impl Fn(HolderId) -> bool,
    ) -> Self {
        let mut by_set: BTreeMap<Place, Vec<u64>> = BTreeMap::new();
        for (node, buffer) in survey.heap.buffers().filter(|&(node, _)| counts(node)) {
            for (place, bytes) in buffer.amounts() {
                let sums =
                    by_set.entry(place).or_insert_with(|| vec![0; survey.ownership.sets.len()]);
                sums[survey.ownership.set(node) as usize] += bytes;
            }
        }
        Self { survey, counts, remains: survey.ids().map(remains).collect(), by_set }
    }

    /// A compiler's caches are spread over many modules, which are listed as the first of them.
    fn namesakes(&self) -> FxHashMap<&str, Vec<HolderId>> {
        let caches = self.survey.ids().filter(|&id| self.survey.holder(id).is_cache);
        let caches = caches.filter(|&id| self.remains[id as usize]);
        caches.into_group_map_by(|&id| self.survey.holder(id).name.as_str()).into_iter().collect()
    }

    /// For each holder and place, all its bytes and those that it holds alone.
    fn totals(&self) -> FxHashMap<(HolderId, Place), (u64, u64)> {
        let (survey, sets) = (self.survey, &self.survey.ownership.sets);
        let namesakes = self.namesakes();
        let group = |id: HolderId| {
            namesakes.get(survey.holder(id).name.as_str()).filter(|group| group.contains(&id))
        };
        let remaining = |id: HolderId| {
            if self.remains[id as usize] {
                Remaining::One(group(id).map_or(id, |group| group[0]))
            } else {
                Remaining::None
            }
        };
        let remaining = sets.fold(Remaining::None, remaining, |a, b| match (a, b) {
            (Remaining::None, other) | (other, Remaining::None) => other,
            (Remaining::One(one), Remaining::One(other)) if one == other => a,
            _ => Remaining::Several,
        });

        let mut totals = FxHashMap::<_, (u64, u64)>::default();
        for (&place, weights) in &self.by_set {
            let mut all = sets.totals(survey.holders.len(), weights.clone());
            for group in namesakes.values().filter(|group| group.len() > 1) {
                group.iter().for_each(|&id| all[id as usize] = 0);
                all[group[0] as usize] = self.shares(group, place).iter().sum();
            }
            for (id, bytes) in (0..).zip(all) {
                if bytes > 0 && self.remains[id as usize] {
                    totals.insert((id, place), (bytes, 0));
                }
            }
            for (remaining, &bytes) in remaining.iter().zip(weights) {
                if let (&Remaining::One(id), 1..) = (remaining, bytes) {
                    totals.entry((id, place)).or_default().1 += bytes;
                }
            }
        }
        totals
    }

    /// One row for each holder and place: GPUs first, then the largest first.
    pub fn rows(&self, notes: &mut Notes) -> PyResult<Vec<HolderRow>> {
        let totals = self.totals();
        // Libraries keep hundreds of small constant arrays.
        let is_notable = |id, bytes| bytes >= MIB || self.survey.holder(id).role == Role::Variable;
        let ranked = (totals.into_iter().filter(|&((id, _), (all, _))| is_notable(id, all)))
            .sorted_by_key(|&((id, place), (all, alone))| {
                (!place.is_gpu() || all < MIB, Reverse((all, alone)), id, place)
            });

        let mut rows = Vec::new();
        for ((id, place), (bytes, alone_bytes)) in ranked {
            let holder = self.survey.holder(id);
            let mut row = HolderRow {
                name: holder.name.clone(),
                kind: holder.role.name(),
                device: place,
                bytes,
                alone_bytes,
                shared_bytes: bytes - alone_bytes,
                shared_with: Vec::new(),
                path: holder.name.clone(),
                branches: Vec::new(),
                state: None,
                advice: None,
            };
            if rows.len() < ROWS_WITH_PATHS {
                self.explain(id, &mut row, notes)?;
            }
            rows.push(row);
        }
        Ok(rows)
    }

    /// The command that frees the most: the top variable, with those it shares most of it with.
    pub fn next_command(&self, rows: &[HolderRow]) -> Option<String> {
        let scarcest = rows.first()?.device.is_gpu();
        let candidates = || {
            rows.iter().filter(|row| {
                row.kind == Role::Variable.name()
                    && row.device.is_gpu() == scarcest
                    && row.bytes >= MIB
                    && row.state.is_none()
            })
        };
        let top = candidates().find(|row| row.advice.is_some()).or_else(|| candidates().next())?;
        let id = self.survey.variables(|name| name == top.name).next()?;
        let largest = self.shares(&[id], top.device).into_iter().position_max()?;
        let group = self.survey.ownership.sets.members(largest as u32);
        let others = (group.into_iter().filter(|&id| self.remains[id as usize]))
            .map(|id| self.survey.holder(id))
            .filter(|other| other.role == Role::Variable && other.name != top.name);
        let mut names = vec![top.name.as_str()];
        names.extend(others.map(|other| other.name.as_str()).take(LISTED_SHARERS));
        Some(self.survey.notebook.command("release", &names))
    }

    /// By set, the bytes in `place` that any of `holders` reaches.
    fn shares(&self, holders: &[HolderId], place: Place) -> Vec<u64> {
        let is_in =
            self.survey.ownership.sets.fold(false, |id| holders.contains(&id), |a, b| a || b);
        let weights = self.by_set[&place].iter().zip(is_in);
        weights.map(|(&bytes, is_in)| if is_in { bytes } else { 0 }).collect()
    }

    fn explain(&self, id: HolderId, row: &mut HolderRow, notes: &mut Notes) -> PyResult<()> {
        let (survey, place) = (self.survey, row.device);
        let shared = survey.ownership.sets.totals(survey.holders.len(), self.shares(&[id], place));
        let is_other = |other: HolderId| {
            let is_namesake = survey.holder(id).is_cache && survey.holder(other).name == row.name;
            other != id && self.remains[other as usize] && !is_namesake
        };
        row.shared_with =
            ((0..).zip(shared).filter(|&(other, bytes)| bytes > 0 && is_other(other)))
                .k_smallest_by_key(LISTED_SHARERS, |&(other, bytes)| (Reverse(bytes), other))
                .map(|(other, bytes)| Share { name: survey.holder(other).name.clone(), bytes })
                .unique_by(|share| share.name.clone())
                .collect();

        let tree = survey.tree(id, place, self.counts);
        row.path = survey.path(id, &tree);
        row.branches = survey.branches(id, &tree);
        let counted = tree.nodes().iter().filter(|&&node| (self.counts)(node));
        let buffers = counted.filter_map(|&node| survey.heap.buffer(node));
        let by_state = buffers.map(|it| (it.offload, it.bytes_at(place))).into_grouping_map().sum();
        let commonest = by_state.into_iter().max_by_key(|&(state, bytes)| (bytes, state));
        row.state = commonest.and_then(|(state, _)| Some(state?.name()));
        drop(tree); // Advice grows one of its own.
        if row.bytes >= MIB && survey.holder(id).role != Role::Hidden {
            let advice =
                ask::<dyn HolderHooks, _>(survey.heap.py(), notes, "give advice", |framework| {
                    framework.advise(survey, id, place)
                })?;
            row.advice = advice.into_iter().flatten().next();
        }
        Ok(())
    }
}

impl Survey<'_> {
    /// The way from a holder to most of the bytes in its `tree`.
    pub fn path(&self, id: HolderId, tree: &Tree) -> String {
        match self.start(id, tree) {
            Some((root, name)) => describe(&self.heap, tree, root, name, &opaque_kinds()),
            None => self.holder(id).name.clone(),
        }
    }

    fn branches(&self, id: HolderId, tree: &Tree) -> Vec<Branch> {
        let found = self
            .start(id, tree)
            .map(|(root, name)| branches(&self.heap, tree, root, name, &opaque_kinds()));
        found.into_iter().flatten().map(|(path, bytes)| Branch { path, bytes }).collect()
    }

    /// The heaviest root of a holder's tree, and how a path from there begins.
    fn start(&self, id: HolderId, tree: &Tree) -> Option<(usize, &str)> {
        let holder = Some(self.holder(id)).filter(|holder| !holder.is_cache)?;
        let root = tree.heaviest(tree.roots())?;
        let entry = holder.entries.iter().find(|entry| entry.object == tree.nodes()[root]);
        Some((root, entry.and_then(|entry| entry.label.as_ref()).unwrap_or(&holder.name)))
    }
}

fn opaque_kinds() -> Vec<Kind> {
    registry::all::<dyn HeapHooks>().flat_map(|hooks| hooks.opaque_kinds()).copied().collect()
}
