//! Moving a framework's buffers.

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::base::{Amounts, Place, Registered};
use crate::heap::{HolderId, Kind, Node};
use crate::notebook::Target;
use crate::offload::{MoveItem, Refusal, Selection};
use crate::report::Report;
use crate::survey::Survey;

inventory::collect!(Registered<dyn Mover>);
inventory::collect!(Registered<dyn Compactor>);

pub trait Mover: Sync {
    /// The buffers that it can move.
    fn kind(&self) -> Kind;

    /// `None` if it also takes host buffers of under 256 KiB. Otherwise, what to do about those.
    fn advice_for_small_buffers(&self) -> Option<&'static str> {
        None
    }

    /// What the targets contain, where that is less than all they lead to.
    fn contents(
        &self,
        _survey: &Survey<'_>,
        _targets: &[Node],
        _named: &[HolderId],
        _spares_shared: bool,
    ) -> Option<Contents> {
        None
    }

    /// Where its buffers belong, for those that are not there.
    fn origins(&self, _survey: &Survey<'_>) -> PyResult<FxHashMap<Node, Place>> {
        Ok(FxHashMap::default())
    }

    /// Checks each candidate. It changes nothing.
    fn select<'a, 'py>(
        &self,
        survey: &'a Survey<'py>,
        targets: &[Target<'py>],
        candidates: Vec<MoveItem>,
    ) -> PyResult<Selected<'a>>;
}

pub struct Contents {
    /// In ascending order.
    pub buffers: Vec<Node>,
    /// What is left out because another model uses it too.
    pub shared: Vec<Refusal>,
}

pub struct Selected<'a> {
    pub selection: Box<dyn Selection + 'a>,
    pub refusals: Vec<Refusal>,
    /// Whether a look at the variables alone has proved too little.
    pub needs_whole_heap: bool,
}

pub trait Compactor: Sync {
    /// The most that `compact` could give back on each GPU.
    fn gain(&self, py: Python<'_>) -> PyResult<Amounts>;

    /// Moves small buffers out of the large cached segments that they pin.
    fn compact(&self, survey: &Survey<'_>, report: &mut Report) -> PyResult<()>;

    /// Allocates anew those of `buffers` that are its own, which a variant has put on the host.
    fn bring_to_vram(
        &self,
        survey: &Survey<'_>,
        buffers: &mut Vec<Node>,
        report: &mut Report,
    ) -> PyResult<()>;
}
