//! Turns a survey into rows of names and numbers.

use std::cmp::Reverse;

use itertools::{Either, Itertools};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::Survey;
use crate::frameworks::{self, Notes};
use crate::heap::{HolderId, Node, SetId, Tree, branches, describe};
use crate::notebook::Role;
use crate::place::{MIB, Place};
use crate::report::{Branch, Holder, Share};

/// Each path costs a search from its holder, so only the largest holders get one.
const ROWS_WITH_PATHS: usize = 20;
const LISTED_SHARERS: usize = 8;

/// A survey's holders, seen as they will be once some are gone.
pub struct Listing<'a, 'py> {
    survey: &'a Survey<'py>,
    counts: &'a dyn Fn(Node) -> bool,
    /// Each set of remaining holders, with the bytes that exactly they reach in one place.
    shares: Vec<(Vec<HolderId>, Place, u64)>,
}

impl<'a, 'py> Listing<'a, 'py> {
    pub fn new(
        survey: &'a Survey<'py>,
        counts: &'a dyn Fn(Node) -> bool,
        remains: impl Fn(HolderId) -> bool,
    ) -> Self {
        let mut by_set: FxHashMap<(SetId, Place), u64> = FxHashMap::default();
        for (node, buffer) in survey.heap.buffers().filter(|&(node, _)| counts(node)) {
            *by_set.entry((survey.ownership.set(node), buffer.place)).or_default() += buffer.bytes;
        }
        // A compiler's caches are spread over many modules, which go together under one name.
        let identity = |&id: &HolderId| match survey.holder(id) {
            cache if cache.is_a_cache() => Either::Left(&cache.name),
            _ => Either::Right(id),
        };
        let remaining = |set| {
            let members = survey.ownership.members(set).iter().copied();
            members.filter(|&id| remains(id)).unique_by(identity).collect()
        };
        let shares = by_set
            .into_iter()
            .sorted()
            .map(|((set, place), bytes)| (remaining(set), place, bytes))
            .collect();
        Self { survey, counts, shares }
    }

    /// One row for each holder and place: GPUs first, then the largest first.
    pub fn rows(&self, notes: &mut Notes) -> PyResult<Vec<Holder>> {
        let mut totals: FxHashMap<(HolderId, Place), (u64, u64)> = FxHashMap::default();
        for (holders, place, bytes) in &self.shares {
            for &id in holders {
                let (all, alone) = totals.entry((id, *place)).or_default();
                *all += bytes;
                *alone += if holders.len() == 1 { *bytes } else { 0 };
            }
        }
        // Libraries keep hundreds of small constant arrays.
        let is_notable = |id, bytes| bytes >= MIB || self.survey.holder(id).role == Role::Variable;
        let ranked = (totals.into_iter().filter(|&((id, _), (all, _))| is_notable(id, all)))
            .sorted_by_key(|&((id, place), (all, alone))| {
                (!place.is_gpu() || all < MIB, Reverse((all, alone)), id, place)
            });

        let mut rows = Vec::new();
        for ((id, place), (bytes, alone_bytes)) in ranked {
            let holder = self.survey.holder(id);
            let mut row = Holder {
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
    pub fn next_command(&self, rows: &[Holder]) -> Option<String> {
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
        let (group, ..) = self.shares_of(id, top.device).max_by_key(|share| share.2)?;
        let others = group
            .iter()
            .map(|&id| self.survey.holder(id))
            .filter(|other| other.role == Role::Variable && other.name != top.name);
        let names: Vec<&str> = [top.name.as_str()]
            .into_iter()
            .chain(others.map(|other| other.name.as_str()).take(LISTED_SHARERS))
            .collect();
        Some(self.survey.notebook.command("release", &names))
    }

    fn shares_of(
        &self,
        id: HolderId,
        place: Place,
    ) -> impl Iterator<Item = &(Vec<HolderId>, Place, u64)> {
        self.shares
            .iter()
            .filter(move |share| share.1 == place && share.0.binary_search(&id).is_ok())
    }

    fn explain(&self, id: HolderId, row: &mut Holder, notes: &mut Notes) -> PyResult<()> {
        let (survey, place) = (self.survey, row.device);
        let sharers = self
            .shares_of(id, place)
            .flat_map(|(holders, _, bytes)| holders.iter().map(|&other| (other, *bytes)));
        row.shared_with =
            (sharers.filter(|&(other, _)| other != id).into_grouping_map().sum().into_iter())
                .k_smallest_by_key(LISTED_SHARERS, |&(other, bytes)| (Reverse(bytes), other))
                .map(|(other, bytes)| Share { name: survey.holder(other).name.clone(), bytes })
                .collect();

        let tree = survey.tree(id, |node, buffer| buffer.place == place && (self.counts)(node));
        row.path = survey.path(id, &tree);
        row.branches = survey.branches(id, &tree);
        let buffers = tree
            .nodes()
            .iter()
            .filter(|&&node| (self.counts)(node))
            .filter_map(|&node| survey.heap.buffer(node));
        let by_state = buffers
            .filter(|buffer| buffer.place == place)
            .map(|buffer| (buffer.away, buffer.bytes))
            .into_grouping_map()
            .sum();
        row.state = by_state
            .into_iter()
            .max_by_key(|&(state, bytes)| (bytes, state))
            .and_then(|(state, _)| state);
        drop(tree); // Advice grows one of its own.
        if row.bytes >= MIB && survey.holder(id).role != Role::Hidden {
            let advice = frameworks::ask(survey.heap.py(), notes, "give advice", |framework| {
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
            Some((root, name)) => {
                describe(&self.heap, tree, root, name, &frameworks::opaque_kinds())
            }
            None => self.holder(id).name.clone(),
        }
    }

    fn branches(&self, id: HolderId, tree: &Tree) -> Vec<Branch> {
        let found = self.start(id, tree).map(|(root, name)| {
            branches(&self.heap, tree, root, name, &frameworks::opaque_kinds())
        });
        found.into_iter().flatten().map(|(path, bytes)| Branch { path, bytes }).collect()
    }

    /// The heaviest root of a holder's tree, and how a path from there begins.
    fn start(&self, id: HolderId, tree: &Tree) -> Option<(usize, &str)> {
        let holder = Some(self.holder(id)).filter(|holder| !holder.is_a_cache())?;
        let root = tree.heaviest(tree.roots())?;
        let entry = holder.entries.iter().find(|entry| entry.object == tree.nodes()[root]);
        Some((root, entry.and_then(|entry| entry.label.as_ref()).unwrap_or(&holder.name)))
    }
}
