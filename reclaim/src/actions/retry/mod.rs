//! `retry_on_oom`: halves the batch until it fits.

mod inputs;

use inputs::Inputs;
use itertools::Itertools;
use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use super::collect::Collection;
use super::free::sweep;
use super::run::Run;
use crate::base::error::{ReclaimError, catch_panics, split_fatal};
use crate::heap::reflect::text;
use crate::notebook::{Notebook, is_out_of_memory};

const USUAL_PARAMETER: &str = "batch_size";

/// A decorator: when the function runs out of memory, calls it again with half the batch size.
#[pyfunction]
#[pyo3(signature = (function=None, /, *, batch_size=None, floor=1))]
pub fn retry_on_oom<'py>(
    py: Python<'py>,
    function: Option<Bound<'py, PyAny>>,
    batch_size: Option<Bound<'py, PyAny>>,
    floor: i64,
) -> PyResult<Bound<'py, PyAny>> {
    let floor = positive(floor.into_pyobject(py)?.as_any(), "floor")?;
    let (function, batch_size) = match function {
        Some(size) if !size.is_callable() && batch_size.is_none() => (None, Some(size)),
        function => (function, batch_size),
    };
    let (parameter, first_size) = match batch_size.as_ref().map(|given| (text(given), given)) {
        Some((Some(name), _)) => (name, None),
        Some((None, size)) => (USUAL_PARAMETER.into(), Some(positive(size, USUAL_PARAMETER)?)),
        None => (USUAL_PARAMETER.into(), None),
    };
    let policy = Bound::new(py, Policy { parameter, first_size, floor })?.into_any();
    function.map_or(Ok(policy.clone()), |function| policy.call1((function,)))
}

fn positive(size: &Bound<'_, PyAny>, name: &str) -> PyResult<u64> {
    let problem = || {
        PyValueError::new_err(format!("{name} must be a whole number of at least 1, not {size:?}"))
    };
    size.extract().ok().filter(|&size| size >= 1).ok_or_else(problem)
}

#[pyclass(frozen, module = "reclaim")]
#[derive(Clone)]
struct Policy {
    parameter: String,
    first_size: Option<u64>,
    floor: u64,
}

#[pymethods]
impl Policy {
    fn __call__<'py>(&self, function: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, inspect) = (function.py(), function.py().import("inspect")?);
        for check in ["isgeneratorfunction", "iscoroutinefunction", "isasyncgenfunction"] {
            if inspect.call_method1(check, (&function,))?.is_truthy()? {
                return Err(PyTypeError::new_err(
                    "a generator or coroutine does its work after it returns; decorate the function that runs it",
                ));
            }
        }
        let signature = inspect.call_method1("signature", (&function,))?;
        if !signature.getattr("parameters")?.contains(&self.parameter)? {
            return Err(PyTypeError::new_err(format!(
                "the function has no parameter {:?}. Add it, or give the name of the one to shrink, as in retry_on_oom(batch_size=\"n\")",
                self.parameter
            )));
        }
        let retrying = Retrying {
            policy: self.clone(),
            function: function.clone().unbind(),
            signature: signature.unbind(),
            memory: Mutex::default(),
        };
        py.import("functools")?.call_method1("update_wrapper", (retrying, function))
    }
}

#[derive(Default)]
struct Memory {
    /// The size that fitted when the caller left the choice to us.
    fitted: Option<u64>,
    last: Option<u64>,
}

#[pyclass(frozen, dict, module = "reclaim")]
pub struct Retrying {
    policy: Policy,
    function: Py<PyAny>,
    signature: Py<PyAny>,
    memory: Mutex<Memory>,
}

#[pymethods]
impl Retrying {
    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, Policy { parameter, floor, .. }) = (arguments.py(), &self.policy);
        let call = self.signature.bind(py).call_method("bind_partial", arguments, keywords)?;
        let given = call.getattr("arguments")?.cast_into::<PyDict>()?;
        // The caller may step through its data by the size it passed, so that is always tried.
        let passed =
            given.get_item(parameter)?.map(|size| positive(&size, parameter)).transpose()?;
        let fitted = self.memory.lock().fitted;
        let mut size = passed.or(fitted).map_or_else(|| self.first_size(&call), Ok)?;
        let (inputs, mut has_swept) = (Inputs::before_call(self.function.bind(py), &call)?, false);
        loop {
            call.getattr("arguments")?.set_item(parameter, size)?;
            let error = match self.attempt(&call) {
                Ok(result) => {
                    let mut memory = self.memory.lock();
                    memory.last = Some(size);
                    if passed.is_none() {
                        memory.fitted = Some(size);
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
            if let Some(input) = catch_panics(|| inputs.used_up())? {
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
            let dropped = catch_panics(|| make_room(py, may_sweep))?;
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

    /// The size of the last call that succeeded.
    #[getter]
    fn batch_size(&self) -> Option<u64> {
        self.memory.lock().last
    }

    fn __get__<'py>(
        this: Bound<'py, Self>,
        instance: Option<Bound<'py, PyAny>>,
        _owner: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match instance {
            Some(instance) => {
                this.py().import("types")?.call_method1("MethodType", (this, instance))
            }
            None => Ok(this.into_any()),
        }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.function)?;
        visit.call(&self.signature)
    }
}

impl Retrying {
    fn attempt<'py>(&self, call: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let arguments = call.getattr("args")?.cast_into::<PyTuple>()?;
        let keywords = call.getattr("kwargs")?.cast_into::<PyDict>()?;
        self.function.bind(call.py()).call(arguments, Some(&keywords))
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
