//! Freeing a framework's buffers from under holders that stay.

use pyo3::prelude::*;

use crate::base::Registered;
use crate::heap::{HolderId, Kind, Node};
use crate::notebook::Target;
use crate::offload::Refusal;
use crate::survey::Survey;

inventory::collect!(Registered<dyn Releaser>);

pub trait Releaser: Sync {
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
