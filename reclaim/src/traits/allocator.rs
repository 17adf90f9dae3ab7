//! Pointing a framework at one of our allocator variants.

use pyo3::prelude::*;
use vramreclaim_allocator::selection::Choice;

use crate::base::{Notes, Registered};
use crate::survey::FindHazards;

inventory::collect!(Registered<dyn AllocatorHook>);

/// A `choice` of `None` is the framework's own allocator.
pub trait AllocatorHook: Sync {
    /// Whether there is anything to switch, for which it may import the framework. A refusal
    /// belongs here, as nothing has changed yet.
    fn check(&self, py: Python<'_>, choice: Option<Choice>) -> PyResult<bool>;

    fn switch(
        &self,
        py: Python<'_>,
        choice: Option<Choice>,
        hazards: FindHazards<'_>,
        notes: &mut Notes,
    ) -> PyResult<()>;

    /// Whether a switch is worth suggesting after an out-of-memory error.
    fn is_switchable(&self, _py: Python<'_>) -> PyResult<bool> {
        Ok(false)
    }

    /// What to say beside the list of variants.
    fn remark(&self, _py: Python<'_>) -> PyResult<Option<&'static str>> {
        Ok(None)
    }
}
