//! What a framework tells a survey.

use pyo3::prelude::*;

use super::{Holder, Survey};
use crate::base::{Place, Registered};
use crate::heap::{Heap, HolderId, Inspector, Kind, Node};
use crate::notebook::Slot;

pub type BoxedInspector<'py> = Box<dyn Inspector<'py> + 'py>;

inventory::collect!(Registered<dyn HeapHooks>);
inventory::collect!(Registered<dyn HolderHooks>);

/// What its objects are, and what they hold.
pub trait HeapHooks: Sync {
    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<BoxedInspector<'py>>;

    /// The kinds whose insides tell the user nothing, such as a model's layers.
    fn opaque_kinds(&self) -> &'static [Kind] {
        &[]
    }

    /// Where Python's count misleads about holders outside the graph, what to add to it.
    fn reference_corrections(&self, _heap: &Heap<'_>) -> PyResult<Vec<(Node, isize)>> {
        Ok(Vec::new())
    }

    /// Whether `value` is one of its own and carries no state. `class` is its module and name.
    fn is_constant(&self, _value: &Bound<'_, PyAny>, _class: (&str, &str)) -> PyResult<bool> {
        Ok(false)
    }
}

/// The references that it keeps behind the user's back, and how to drop them.
pub trait HolderHooks: Sync {
    /// Hidden holders for single entries of its modules' tables. What an entry keeps is then the
    /// entry's, and no longer the module's.
    fn caches<'py>(&self, _heap: &Heap<'py>) -> PyResult<Vec<Holder<'py>>> {
        Ok(Vec::new())
    }

    /// Marks as hidden those holders that are really this framework's caches.
    fn adopt_caches(&self, _survey: &mut Survey<'_>) -> PyResult<()> {
        Ok(())
    }

    /// The references to cut so that garbage which the collector cannot break up is freed.
    fn break_cycles<'py>(&self, _survey: &Survey<'py>) -> PyResult<Vec<Slot<'py>>> {
        Ok(Vec::new())
    }

    /// Whether dropping references may uncover a native holder that a second walk would find.
    fn may_hide_holders(&self, _: &Survey<'_>, _goes: &dyn Fn(Node) -> bool) -> PyResult<bool> {
        Ok(false)
    }

    /// One line on how this holder could do without its memory.
    fn advise(&self, _: &Survey<'_>, _: HolderId, _: Place) -> PyResult<Option<String>> {
        Ok(None)
    }
}
