//! What a framework implements so that its memory can be moved or released.

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::base::place::Place;
use crate::heap::{HolderId, Kind, Node};
use crate::notebook::Target;
use crate::offload::{MoveItem, Refusal, Selection};
use crate::survey::Survey;

pub trait Mover {
    /// The buffers that it can move.
    fn kind(&self) -> Kind;

    /// Whether it also takes host buffers of under 256 KiB.
    fn moves_small_buffers(&self) -> bool {
        true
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

pub trait Releaser {
    /// The buffers that it can take from under their holders.
    fn kind(&self) -> Kind;

    /// Decides what to take. It changes nothing.
    fn take<'a, 'py>(
        &self,
        survey: &'a Survey<'py>,
        request: &ReleaseRequest<'_, 'py>,
    ) -> PyResult<Taken<'a>>;
}

pub struct ReleaseRequest<'a, 'py> {
    pub targets: &'a [Target<'py>],
    /// The variables that are about to be deleted.
    pub variables: &'a [HolderId],
    /// What a released object's errors name.
    pub label: &'a str,
    /// Whether a buffer would go if the target were not an argument of the running call.
    pub is_held_by_the_call: &'a dyn Fn(Node) -> bool,
}

#[derive(Default)]
pub struct Taken<'a> {
    pub buffers: Vec<Node>,
    /// The objects that become unusable.
    pub objects: Vec<Node>,
    /// Buffers that stay because the user keeps their values, each with a holder that does.
    pub keepers: Vec<(Node, HolderId)>,
    pub refusals: Vec<Refusal>,
    pub commit: Option<Box<dyn FnOnce() -> PyResult<()> + 'a>>,
}
