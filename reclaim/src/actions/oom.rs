//! The note that goes under the traceback of an out-of-memory error.

use pyo3::prelude::*;

use super::plan::{Plan, WORTH_DROPPING_BYTES};
use crate::base::Notes;
use crate::notebook::{Notebook, is_out_of_memory};
use crate::report::OomNote;
use crate::survey::{Extent, Survey};

/// What to show under the traceback of `error`, if it is an out-of-memory error. Frees nothing.
pub fn oom_note(error: &Bound<'_, PyAny>) -> PyResult<Option<OomNote>> {
    if !is_out_of_memory(error) {
        return Ok(None);
    }
    let (notebook, mut notes) = (Notebook::current(error.py())?, Notes::default());
    let survey = Survey::take(&notebook, &[], Extent::AfterCell, &mut notes)?;
    let plan = Plan::new(&survey, &[], |_| true, WORTH_DROPPING_BYTES);
    let (held, release) = plan.remainder(&survey, &mut notes)?;
    let way_out = super::use_allocator::way_out(error.py())?;
    Ok(Some(OomNote::new(plan.items(&survey, "garbage"), held, release, way_out)))
}
