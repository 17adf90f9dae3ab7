//! How a framework teaches the walk what the collector cannot see.

use std::fmt;
use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};

use super::Resident;
use crate::base::{Offload, Place};

/// What an object is to the inspector that claimed it. It reads as "torch tensor".
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Kind {
    pub module: &'static str,
    pub name: &'static str,
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.module, self.name)
    }
}

/// The objects that an inspector claims. The first pattern that matches a type wins.
pub enum Pattern<'py> {
    /// Instances of this type and its subclasses.
    Subclass(Bound<'py, PyType>),
    /// Instances of any type with this one's `tp_traverse`: a native family with no common base.
    Sibling(Bound<'py, PyType>),
}

/// A sort of edge that `tp_traverse` does not report.
#[derive(PartialEq)]
pub struct Link {
    /// How it reads in a path. The empty label is silent.
    pub label: &'static str,
    /// Whether native code counts this reference, and Python's reference count does not.
    pub native: bool,
    /// Whether what lies beyond it has no name that the user could type.
    pub ends_path: bool,
}

impl Link {
    pub const fn python(label: &'static str) -> Self {
        Self { label, native: false, ends_path: false }
    }

    pub const fn native(label: &'static str) -> Self {
        Self { label, native: true, ends_path: false }
    }

    pub const fn ending_path(self) -> Self {
        Self { ends_path: true, ..self }
    }
}

/// A range of memory that lives as long as the object that declares it.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// A GPU or the host. `amounts` says how much of it is paged out.
    pub place: Place,
    /// Zero if unknown; the buffer is then never matched with another.
    pub address: usize,
    pub bytes: u64,
    /// The memory is someone else's, so where two buffers cover it, the other one counts.
    pub borrowed: bool,
    pub offload: Option<Offload>,
    /// The walk measures it.
    pub resident: Option<Resident>,
}

impl Buffer {
    pub fn new(place: Place, address: usize, bytes: u64) -> Self {
        Self { place, address, bytes, borrowed: false, offload: None, resident: None }
    }

    pub fn range(self) -> Range<usize> {
        self.address..self.address + self.bytes as usize
    }

    /// What it really takes, and where.
    pub fn amounts(self) -> impl Iterator<Item = (Place, u64)> {
        let Resident { resident_bytes, paged_out_bytes } =
            self.resident.unwrap_or(Resident::in_ram(self.bytes));
        let below = if self.place.is_gpu() { Place::Host } else { Place::Disk };
        [(self.place, resident_bytes), (below, paged_out_bytes)]
            .into_iter()
            .filter(|part| part.1 > 0)
    }

    pub fn bytes_at(self, place: Place) -> u64 {
        self.amounts().find(|part| part.0 == place).map_or(0, |part| part.1)
    }

    /// The lowest address and the length of the memory that a non-empty array's strides span.
    pub fn extent(
        first: usize,
        shape: &[isize],
        strides: &[isize],
        item_bytes: u64,
    ) -> (usize, u64) {
        let spans = || shape.iter().zip(strides).map(|(length, stride)| (length - 1) * stride);
        let lowest = first.wrapping_add_signed(spans().filter(|&span| span < 0).sum());
        (lowest, spans().map(|span| span.unsigned_abs() as u64).sum::<u64>() + item_bytes)
    }
}

#[derive(Default)]
pub struct Findings<'py> {
    /// Of the object that is being inspected.
    pub kind: Kind,
    pub(super) links: Vec<(Bound<'py, PyAny>, &'static Link)>,
    pub(super) elsewhere: Vec<[Bound<'py, PyAny>; 2]>,
    pub(super) buffer: Option<Buffer>,
    pub(super) is_dead_end: bool,
}

impl<'py> Findings<'py> {
    /// Records that the inspected object keeps `target` alive.
    pub fn link(&mut self, target: Bound<'py, PyAny>, link: &'static Link) {
        // An object array may have millions of strings.
        if !target.is_none() && !target.is_exact_instance_of::<PyString>() {
            self.links.push((target, link));
        }
    }

    /// Records a Python reference that another object holds, and that only this one reveals.
    pub fn link_between(&mut self, source: Bound<'py, PyAny>, target: Bound<'py, PyAny>) {
        self.elsewhere.push([source, target]);
    }

    /// Keeps the walk from following what the collector sees in the inspected object.
    pub fn dead_end(&mut self) {
        self.is_dead_end = true;
    }

    pub fn buffer(&mut self, buffer: Buffer) {
        self.buffer = (buffer.bytes > 0).then_some(buffer);
    }
}

pub trait Inspector<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)>;

    /// The kinds that must not be picked up from the collector's list, but only through a holder.
    fn unsafe_to_pick_up(&self) -> &'static [Kind] {
        &[]
    }

    /// Must run no user code: read through the base type's descriptors, never the instance.
    /// An error keeps what was found before it and does not stop the walk.
    fn inspect(&self, object: &Bound<'py, PyAny>, found: &mut Findings<'py>) -> PyResult<()>;
}

/// Only gives each type's instances a kind: the collector already sees what is in them.
pub struct Marker<'py>(pub Vec<(Bound<'py, PyType>, Kind)>);

impl<'py> Inspector<'py> for Marker<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        self.0.iter().map(|(class, kind)| (Pattern::Subclass(class.clone()), *kind)).collect()
    }

    fn inspect(&self, _: &Bound<'py, PyAny>, _: &mut Findings<'py>) -> PyResult<()> {
        Ok(())
    }
}
