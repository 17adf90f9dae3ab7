//! Recognising an out-of-memory error, and the note that goes under its traceback.

use std::iter::successors;

use pyo3::exceptions::{PyBaseException, PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;

use super::plan::{Plan, WORTH_DROPPING_BYTES};
use crate::error::guarded;
use crate::frameworks::Notes;
use crate::heap::reflect::{ancestry, type_text};
use crate::notebook::Notebook;
use crate::report::OomNote;
use crate::survey::Survey;

const ERROR_CLASSES: [&str; 2] = ["OutOfMemoryError", "ResourceExhaustedError"];
/// For the libraries that raise a plain error, in lower case.
const ERROR_PHRASES: [&str; 6] = [
    "out of memory",
    "out_of_memory",
    "_status_alloc_failed",
    "can't allocate memory",
    "resource_exhausted",
    "cudaerrormemoryallocation",
];
const LONGEST_CHAIN: usize = 16;

/// Whether this error, or one that caused it, means that memory ran out.
pub fn is_out_of_memory(error: &Bound<'_, PyAny>) -> bool {
    let is_one = |error: Bound<'_, PyAny>| {
        let classes: Vec<String> =
            ancestry(&error).iter().map(|class| type_text(class, "__name__")).collect();
        let may_be_by_text = error.is_instance_of::<PyRuntimeError>()
            || classes.iter().any(|class| class.to_lowercase().contains("cuda"));
        let message = || {
            error.str().map(|message| message.to_string_lossy().to_lowercase()).unwrap_or_default()
        };
        error.is_instance_of::<PyMemoryError>()
            || classes.iter().any(|class| ERROR_CLASSES.contains(&class.as_str()))
            || may_be_by_text && ERROR_PHRASES.iter().any(|phrase| message().contains(phrase))
    };
    let causes = successors(Some(error.clone()), |error| {
        error.getattr("__cause__").ok().filter(|cause| cause.is_instance_of::<PyBaseException>())
    });
    causes.take(LONGEST_CHAIN).any(is_one)
}

/// What to show under the traceback of `error`, if it is an out-of-memory error. Frees nothing.
#[pyfunction]
pub fn oom_note(error: &Bound<'_, PyAny>) -> PyResult<Option<OomNote>> {
    guarded(|| {
        if !is_out_of_memory(error) {
            return Ok(None);
        }
        let (notebook, mut notes) = (Notebook::current(error.py())?, Notes::default());
        let survey = Survey::after_cell(&notebook, &mut notes)?;
        let plan = Plan::new(&survey, &[], |_| true, WORTH_DROPPING_BYTES);
        let (held, release) = plan.remainder(&survey, &mut notes)?;
        let could_spill = crate::allocators::could_spill(error.py())?;
        Ok(Some(OomNote::new(plan.items(&survey, "garbage"), held, release, could_spill)))
    })
}
