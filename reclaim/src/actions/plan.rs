//! Decides which references to drop. It changes nothing.

use std::rc::Rc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::base::{Amounts, MIB, Notes, Place, Role};
use crate::heap::{Buffer, HolderId, Node};
use crate::notebook::{LAST_TRACEBACK, Slot};
use crate::report::{HolderRow, Item};
use crate::survey::{Listing, Survey};

/// A hidden reference that keeps less than this alive is worth more than its memory.
pub const WORTH_DROPPING_BYTES: u64 = MIB;

pub struct Plan {
    dropping: FixedBitSet,
    /// The buffers that will be gone.
    freed: FixedBitSet,
    /// By set of holders: the first of them that goes, and whether they all do.
    fates: Vec<(Option<HolderId>, bool)>,
}

impl Plan {
    /// Deletes `variables`, and drops each hidden reference that would still keep `worth_bytes`
    /// alive, counting only the buffers that are `of_interest`.
    pub fn new(
        survey: &Survey<'_>,
        variables: &[HolderId],
        of_interest: impl Fn(Node) -> bool,
        worth_bytes: u64,
    ) -> Self {
        let with_role = |role| survey.ids().filter(move |&id| survey.holder(id).role == role);
        let mut dropping = FixedBitSet::with_capacity(survey.holders.len());
        dropping.extend(with_role(Role::Garbage).chain(variables.to_vec()).map(|id| id as usize));
        let ownership = &survey.ownership;
        let keeps_alive = {
            let may_go = ownership.every_holder(|id| {
                dropping.contains(id as usize) || survey.holder(id).role == Role::Hidden
            });
            let buffers =
                survey.heap.buffers().filter(|&(node, _)| of_interest(node) && may_go(node));
            let by_set = ownership.by_set(buffers.map(|(node, buffer)| (node, buffer.bytes)));
            ownership.sets.totals(survey.holders.len(), by_set)
        };
        let hidden = with_role(Role::Hidden).map(|id| id as usize);
        dropping.extend(hidden.filter(|&id| keeps_alive[id] >= worth_bytes));

        let fate = |id: HolderId| {
            if dropping.contains(id as usize) { (Some(id), true) } else { (None, false) }
        };
        let fates = ownership
            .sets
            .fold((None, true), fate, |a, b| (a.0.into_iter().chain(b.0).min(), a.1 && b.1));
        let mut this =
            Self { dropping, fates, freed: FixedBitSet::with_capacity(survey.heap.len()) };
        for (node, _) in survey.heap.buffers() {
            if this.lets_go_of(survey, node) {
                this.mark_freed(node);
            }
        }
        this
    }

    pub fn drops(&self, id: HolderId) -> bool {
        self.dropping.contains(id as usize)
    }

    pub fn frees(&self, buffer: Node) -> bool {
        self.freed.contains(buffer as usize)
    }

    /// For a buffer that is taken from under holders that stay.
    pub fn mark_freed(&mut self, buffer: Node) {
        self.freed.insert(buffer as usize);
    }

    /// For a buffer that something unseen holds.
    pub fn mark_kept(&mut self, buffer: Node) {
        self.freed.remove(buffer as usize);
    }

    /// A line for each reference that goes. Memory that several kept counts under the first, and
    /// under `otherwise` if none of them did.
    pub fn items(&self, survey: &Survey<'_>, otherwise: &str) -> Vec<Item> {
        let mut amounts = (survey.heap.buffers().filter(|&(node, _)| self.frees(node)))
            .flat_map(|(node, buffer)| {
                buffer.amounts().map(move |part| (self.first_dropped(survey, node), part))
            })
            .into_grouping_map()
            .collect::<Amounts>();

        let mut items: Vec<Item> = Vec::new();
        for id in survey.ids().filter(|&id| self.drops(id)).map(Some).chain([None]) {
            let holder = id.map(|id| survey.holder(id));
            let name = holder.map_or(otherwise, |holder| &holder.name);
            let freed = amounts.remove(&id).unwrap_or_default();
            let is_a_reference = holder.is_some_and(|holder| holder.role != Role::Garbage);
            let nothing = (freed.total() == 0 && is_a_reference).then_some((Place::Host, 0));
            for (place, bytes) in
                freed.iter().chain(nothing).filter(|&(_, bytes)| is_a_reference || bytes >= MIB)
            {
                let detail = id.filter(|_| name == LAST_TRACEBACK).and_then(|id| {
                    let path = survey.path(id, &survey.tree(id, place, |node| self.frees(node)));
                    Some(path.split_once(" -> ")?.1.to_owned())
                });
                items.push(Item { name: name.to_owned(), device: place, bytes, detail });
            }
        }
        items
    }

    /// By its address, the name that `items` counts each buffer under.
    pub fn credits(&self, survey: &Survey<'_>, otherwise: &str) -> FxHashMap<usize, Rc<str>> {
        let freed = survey.heap.buffers().filter(|&(node, _)| self.frees(node));
        let mut names = FxHashMap::default();
        let credit = |(node, buffer): (Node, Buffer)| {
            let id = self.first_dropped(survey, node);
            let name = || Rc::from(id.map_or(otherwise, |id| &survey.holder(id).name));
            (buffer.address, Rc::clone(names.entry(id).or_insert_with(name)))
        };
        freed.filter(|(_, buffer)| buffer.address != 0).map(credit).collect()
    }

    fn first_dropped(&self, survey: &Survey<'_>, buffer: Node) -> Option<HolderId> {
        self.fates[survey.ownership.set(buffer) as usize].0
    }

    /// Whether every holder of `node` goes.
    pub fn lets_go_of(&self, survey: &Survey<'_>, node: Node) -> bool {
        self.fates[survey.ownership.set(node) as usize].1
    }

    /// Who will hold what afterwards, and the command to run next.
    pub fn remainder(
        &self,
        survey: &Survey<'_>,
        notes: &mut Notes,
    ) -> PyResult<(Vec<HolderRow>, Option<String>)> {
        let survives = |node| !self.frees(node);
        let listing = Listing::new(survey, &survives, |id| !self.drops(id));
        let rows = listing.rows(notes)?;
        let next = listing.next_command(&rows);
        Ok((rows, next))
    }

    pub fn drops_a_reference(&self, survey: &Survey<'_>) -> bool {
        self.dropping.ones().any(|id| !survey.holders[id].slots.is_empty())
    }

    /// Whether any of the dropping is a call into a library, which may let go of anything.
    pub fn empties_a_cache(&self, survey: &Survey<'_>) -> bool {
        self.dropping.ones().any(|id| survey.holders[id].is_cache)
    }

    /// Every object that may be garbage once the references are dropped.
    pub fn suspects<'a, 'py>(&self, survey: &'a Survey<'py>) -> Vec<&'a Bound<'py, PyAny>> {
        let staying =
            survey.ids().filter(|&id| !self.drops(id) && survey.holder(id).role != Role::Native);
        let roots = staying.flat_map(|id| survey.holder(id).nodes());
        survey.heap.beyond(roots.chain(survey.libraries.iter().copied()))
    }

    /// Ends the survey, which must not outlive the references it would keep alive.
    pub fn into_slots<'py>(self, survey: Survey<'py>) -> Vec<Slot<'py>> {
        let dropped = survey.holders.into_iter().zip(0..).filter(|&(_, id)| self.drops(id));
        dropped.flat_map(|(holder, _)| holder.slots).collect()
    }
}
