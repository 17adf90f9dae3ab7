//! `retry_on_oom`: halves the batch until it fits.

mod inputs;

use inputs::Inputs;
use itertools::Itertools;
use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::collect::Collection;
use super::free::sweep;
use super::run::Run;
use crate::base::{ReclaimError, split_fatal};
use crate::notebook::{Notebook, is_out_of_memory};

pub fn positive(size: &Bound<'_, PyAny>, name: &str) -> PyResult<u64> {
    let problem = || {
        PyValueError::new_err(format!("{name} must be a whole number of at least 1, not {size:?}"))
    };
    size.extract().ok().filter(|&size| size >= 1).ok_or_else(problem)
}

#[derive(Clone)]
pub struct Policy {
    pub parameter: String,
    pub first_size: Option<u64>,
    pub floor: u64,
}

#[derive(Default)]
struct Sizes {
    /// The size that fitted when the caller left the choice to us.
    fitted: Option<u64>,
    last: Option<u64>,
}

/// One decorated function's policy, and what its calls have shown.
pub struct Retry {
    policy: Policy,
    sizes: Mutex<Sizes>,
}

impl Retry {
    pub fn new(policy: Policy) -> Self {
        Self { policy, sizes: Mutex::default() }
    }

    pub fn last_size(&self) -> Option<u64> {
        self.sizes.lock().last
    }

    /// `call` is an `inspect.BoundArguments`.
    pub fn call<'py>(
        &self,
        function: &Bound<'py, PyAny>,
        call: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, Policy { parameter, floor, .. }) = (call.py(), &self.policy);
        let given = call.getattr("arguments")?.cast_into::<PyDict>()?;
        // The caller may step through its data by the size it passed, so that is always tried.
        let passed =
            given.get_item(parameter)?.map(|size| positive(&size, parameter)).transpose()?;
        let fitted = self.sizes.lock().fitted;
        let mut size = passed.or(fitted).map_or_else(|| self.first_size(call), Ok)?;
        let (inputs, mut has_swept) = (Inputs::before_call(function, call)?, false);
        loop {
            call.getattr("arguments")?.set_item(parameter, size)?;
            let arguments = call.getattr("args")?.cast_into::<PyTuple>()?;
            let keywords = call.getattr("kwargs")?.cast_into::<PyDict>()?;
            let error = match function.call(arguments, Some(&keywords)) {
                Ok(result) => {
                    let mut sizes = self.sizes.lock();
                    sizes.last = Some(size);
                    if passed.is_none() {
                        sizes.fitted = Some(size);
                    }
                    return Ok(result);
                }
                Err(error) if is_out_of_memory(error.value(py)) => error,
                Err(error) => return Err(error),
            };
            let may_sweep = !has_swept && Notebook::current(py)?.has_traceback();
            if size <= *floor && !may_sweep {
                return Err(error);
            }
            if let Some(input) = inputs.used_up()? {
                let refusal = ReclaimError::new_err(format!(
                    "out of memory at {parameter}={size}, and not tried again: the failed attempt \
                     may have used up part of {input}, and those items would be lost. Pass a list \
                     that the function leaves as it is, or make the iterator inside the function"
                ));
                refusal.set_cause(py, Some(error));
                return Err(refusal);
            }
            // The error's frames are all that still holds the failed attempt.
            let last_error = (size <= *floor).then_some(error);
            let dropped = make_room(py, may_sweep)?;
            has_swept = true;
            let failure = format!("Out of memory at {parameter}={size}");
            let remedy = match (dropped, last_error) {
                (Some(dropped), _) => format!("dropped {dropped}, and trying again"),
                (None, Some(error)) => return Err(error),
                (None, None) => {
                    size = (size / 2).max(*floor);
                    let whose = if passed.is_some() { ", less than the caller passed" } else { "" };
                    format!("trying {size}{whose}")
                }
            };
            let message = format!(
                "{failure}; {remedy}. Nothing was rolled back: any steps and gradients of the \
                 failed attempt still count.\n"
            );
            py.import("sys")?.getattr("stderr")?.call_method1("write", (message,))?;
        }
    }

    /// The decorator's size, or else the function's default.
    fn first_size(&self, call: &Bound<'_, PyAny>) -> PyResult<u64> {
        let Policy { parameter, first_size, .. } = &self.policy;
        if let Some(size) = first_size {
            return Ok(*size);
        }
        call.call_method0("apply_defaults")?;
        let default = call.getattr("arguments")?.get_item(parameter).map_err(|_| {
            PyTypeError::new_err(format!(
                "pass {parameter}, or give retry_on_oom a batch_size to start from"
            ))
        })?;
        positive(&default, parameter)
    }
}

/// Frees the failed attempt. With `may_sweep` it drops hidden references too, and names them.
fn make_room(py: Python<'_>, may_sweep: bool) -> PyResult<Option<String>> {
    Collection::full(py)?.run()?;
    let mut run = Run::begin(Notebook::current(py)?, false)?;
    if may_sweep && !run.is_halted() {
        // With no room for a walk, a smaller batch is still worth trying.
        _ = split_fatal(py, sweep(&mut run, &|_| false, false))?;
    }
    run.trim()?;
    let names = run.report.dropped.iter().map(|item| item.name.as_str()).unique().collect_vec();
    Ok((!names.is_empty()).then(|| names.join(", ")))
}
