//! One look at the whole process: the heap, its roots, and which roots reach which buffer.

mod attribution;
mod builtins;
mod classes;
mod constants;
mod hazards;
mod hooks;
mod lru_caches;
mod names;
mod passed;
mod rows;
mod threads;

use fixedbitset::FixedBitSet;
pub use hazards::{FindHazards, GraphCapture, Hazards};
pub use hooks::{BoxedInspector, HeapHooks, HolderHooks};
use inventory::Collect;
use itertools::Itertools;
pub use passed::Passed;
use pyo3::prelude::*;
pub use rows::Listing;
pub use threads::ThreadReach;

use crate::base::{Notes, Place, Provider, Registered, Role, ask, ram, registry};
use crate::heap::{Heap, HolderId, Node, Ownership, Tree, Walk};
use crate::notebook::{Entry, Notebook, Progress, Root, Roots, Target};

#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Everything,
    /// For a hook that runs as a cell ends, when the kernel's own frames still hold its result.
    AfterCell,
    /// Leaves out the libraries and the garbage, which are most of a kernel's objects.
    Variables,
}

pub type Holder<'py> = Root<'py, Node>;

/// It keeps every object alive, so drop it before collecting.
pub struct Survey<'py> {
    pub notebook: Notebook<'py>,
    pub heap: Heap<'py>,
    /// Indexed by [`HolderId`]: variables first, then hidden references, then the rest.
    pub holders: Vec<Holder<'py>>,
    pub ownership: Ownership,
    /// Where the imported modules start, those that hold no buffer included.
    pub libraries: Vec<Node>,
    /// The frameworks whose objects could not be inspected.
    pub unseen: Vec<Provider>,
    /// Whether the libraries and the garbage were walked too.
    pub is_whole: bool,
}

impl<'py> Survey<'py> {
    /// The caller holds one reference to each of `objects`, which are walked wherever they are.
    pub fn take(
        notebook: &Notebook<'py>,
        objects: &[&Bound<'py, PyAny>],
        extent: Extent,
        notes: &mut Notes,
    ) -> PyResult<Self> {
        let py = notebook.names.py();
        let mut unseen = Vec::new();
        let mut inspectors =
            ask::<dyn HeapHooks, _>(py, notes, "inspect its objects", |framework| {
                framework.inspector(py).inspect_err(|_| unseen.push(framework.provider))
            })?;
        if extent == Extent::Variables {
            inspectors.push(Box::new(classes::LibraryClasses(py)));
        }
        let paused = crate::heap::cpython::CollectorPause::new(py);
        let with_libraries = extent != Extent::Variables;
        let Roots { mut roots, mut boundaries, modules: mut walls } =
            Roots::gather(notebook, with_libraries)?;
        if with_libraries {
            boundaries.append(&mut walls);
        }
        roots.retain(|root| extent != Extent::AfterCell || root.role != Role::Caller);
        let budget_bytes = ram::now()?.available_bytes / 2;
        let progress = Progress::objects("Looking for tensors");
        let show = |seen| progress.set(seen);
        let mut walk = Walk::new(py, inspectors, &walls, &boundaries, budget_bytes, &show);
        let mut holders: Vec<_> = roots.into_iter().map(|root| enrol(root, &mut walk)).collect();
        for object in objects {
            walk.add_from_stack(object);
        }
        if with_libraries {
            walk.add_the_rest()?;
        }
        let mut heap = walk.finish()?;
        drop((progress, paused));

        let libraries = holders.iter().filter(|holder| holder.role == Role::Library);
        let libraries = libraries.flat_map(Holder::nodes).collect();
        let caches = ask::<dyn HolderHooks, _>(py, notes, "list its caches", |framework| {
            framework.caches(&heap)
        })?;
        let caches = caches.into_iter().flatten().collect();
        let corrections =
            ask::<dyn HeapHooks, _>(py, notes, "explain its references", |framework| {
                framework
                    .reference_corrections(&heap)
                    .inspect_err(|_| unseen.push(framework.provider))
            })?;
        let corrections = corrections.into_iter().flatten().collect();
        let ownership = attribution::attribute(&heap, &mut holders, caches, &corrections, extent)?;
        heap.forget_parents();
        let mut survey = Self {
            notebook: notebook.clone(),
            heap,
            holders,
            ownership,
            libraries,
            unseen,
            is_whole: with_libraries,
        };
        ask::<dyn HolderHooks, _>(py, notes, "name its caches", |framework| {
            framework.adopt_caches(&mut survey)
        })?;
        Ok(survey)
    }

    /// The providers of `T` whose objects the walk has seen.
    pub fn seen<T: ?Sized + 'static>(&self) -> Vec<&'static Registered<T>>
    where
        Registered<T>: Collect,
    {
        registry::active(self.heap.py()).filter(|it| !self.unseen.contains(&it.provider)).collect()
    }

    pub fn holder(&self, id: HolderId) -> &Holder<'py> {
        &self.holders[id as usize]
    }

    pub fn ids(&self) -> impl Iterator<Item = HolderId> + use<> {
        0..self.holders.len() as HolderId
    }

    /// Tells for any node, in constant time, whether one of its holders passes `test`.
    pub fn held_by(&self, test: impl Fn(&Holder<'py>) -> bool) -> impl Fn(Node) -> bool {
        self.ownership.any_holder(move |id| test(self.holder(id)))
    }

    /// Likewise, whether all of them do.
    pub fn held_only_by(&self, test: impl Fn(&Holder<'py>) -> bool) -> impl Fn(Node) -> bool {
        self.ownership.every_holder(move |id| test(self.holder(id)))
    }

    pub fn variables<'a>(
        &'a self,
        is_wanted: impl Fn(&str) -> bool + 'a,
    ) -> impl Iterator<Item = HolderId> + 'a {
        self.ids().filter(move |&id| {
            self.holder(id).role == Role::Variable && is_wanted(&self.holder(id).name)
        })
    }

    pub fn reach(&self, from: impl IntoIterator<Item = Node>) -> FixedBitSet {
        self.heap.reach(from.into_iter().filter(|&node| !self.heap.is_boundary(node)), |node| {
            self.ownership.enters(&self.heap, node)
        })
    }

    pub fn reach_of(&self, targets: &[Target<'py>]) -> FixedBitSet {
        self.reach(targets.iter().filter_map(|target| self.heap.node_of(&target.object)))
    }

    /// The paths from a holder, weighted by what the buffers that `counts` accepts take in `place`.
    pub fn tree(&self, id: HolderId, place: Place, counts: impl Fn(Node) -> bool) -> Tree {
        Tree::grow(&self.heap, &self.ownership, self.holder(id).nodes(), |node, buffer| {
            if counts(node) { buffer.bytes_at(place) } else { 0 }
        })
    }

    pub fn holds_memory(&self, target: &Target<'py>) -> bool {
        self.heap
            .node_of(&target.object)
            .is_some_and(|node| self.heap.reaches_buffer(node) && !self.heap.is_boundary(node))
    }

    /// An object that holds nothing may be shared by chance, as `()` is, so it names no variable.
    pub fn variables_of(&self, targets: &[Target<'py>]) -> Vec<HolderId> {
        let targets = targets.iter().filter(|it| !it.passed_itself || self.holds_memory(it));
        let names = targets.flat_map(|target| &target.names).collect_vec();
        self.variables(|name| names.iter().any(|named| *named == name)).collect()
    }

    /// The names of the variables that hold any of `buffers`, among those that `counts`.
    pub fn variables_holding(
        &self,
        buffers: impl IntoIterator<Item = Node>,
        counts: impl Fn(HolderId) -> bool,
    ) -> Vec<String> {
        let sets = buffers.into_iter().map(|node| self.ownership.set(node));
        let ids = self.ownership.sets.members_of_any(sets).into_iter();
        let holders = ids.filter(|&id| counts(id)).map(|id| self.holder(id));
        holders.filter(|it| it.role == Role::Variable).map(|it| it.name.clone()).collect()
    }
}

impl Holder<'_> {
    pub fn nodes(&self) -> impl Iterator<Item = Node> + '_ {
        self.entries.iter().map(|entry| entry.object)
    }
}

fn enrol<'py>(root: Root<'py>, walk: &mut Walk<'_, 'py>) -> Holder<'py> {
    let Root { role, name, entries, mentions, slots, is_cache } = root;
    let entries = entries.into_iter().filter_map(|Entry { object, label }| {
        let node = match role {
            Role::Caller | Role::Thread { .. } => walk.add_from_stack(&object),
            _ => walk.add(&object),
        }?;
        // Only a module starts at a boundary, its own globals; `import numpy` holds no array.
        let is_own_globals = role == Role::Library && label.is_none();
        (is_own_globals || !walk.is_boundary(node)).then_some(Entry { object: node, label })
    });
    let entries = entries.collect();
    let mentions = mentions.iter().filter_map(|object| walk.add(object)).collect();
    Root { role, name, entries, mentions, slots, is_cache }
}
