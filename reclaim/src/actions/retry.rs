//! `retry_on_oom`: halves the batch until it fits.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use rustc_hash::FxHashMap;

use super::collect::Collection;
use super::oom::is_out_of_memory;
use super::run::Run;
use crate::error::guarded;
use crate::heap::reflect::text;
use crate::notebook::Notebook;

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
    /// For each size that was asked for, the one that fitted.
    fitted: FxHashMap<u64, u64>,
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
        let (py, parameter) = (arguments.py(), &self.policy.parameter);
        let call = self.signature.bind(py).call_method("bind_partial", arguments, keywords)?;
        let asked = self.first_size(&call)?;
        let mut size = self.memory().fitted.get(&asked).copied().unwrap_or(asked);
        loop {
            call.getattr("arguments")?.set_item(parameter, size)?;
            let (arguments, keywords) = (
                call.getattr("args")?.cast_into::<PyTuple>()?,
                call.getattr("kwargs")?.cast_into::<PyDict>()?,
            );
            match self.function.bind(py).call(arguments, Some(&keywords)) {
                Ok(result) => {
                    let mut memory = self.memory();
                    memory.fitted.insert(asked, size);
                    memory.last = Some(size);
                    return Ok(result);
                }
                Err(error) if size <= self.policy.floor || !is_out_of_memory(error.value(py)) => {
                    return Err(error);
                }
                // The error's frames are all that still holds the failed attempt.
                Err(error) => drop(error),
            }
            guarded(|| {
                Collection::full(py)?.run()?;
                Run::begin(Notebook::current(py)?, false)?.trim()
            })?;
            let smaller = (size / 2).max(self.policy.floor);
            let message = format!(
                "Out of memory at {parameter}={size}; trying {smaller}. Nothing was rolled back: \
                 any steps and gradients of the failed attempt still count.\n"
            );
            py.import("sys")?.getattr("stderr")?.call_method1("write", (message,))?;
            size = smaller;
        }
    }

    /// The size of the last call that succeeded.
    #[getter]
    fn batch_size(&self) -> Option<u64> {
        self.memory().last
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
    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The caller's size, or else the decorator's, or else the function's default.
    fn first_size(&self, call: &Bound<'_, PyAny>) -> PyResult<u64> {
        let parameter = &self.policy.parameter;
        let given = || call.getattr("arguments")?.get_item(parameter);
        if let (Err(_), Some(size)) = (given(), self.policy.first_size) {
            return Ok(size);
        }
        call.call_method0("apply_defaults")?;
        let missing = |_| {
            PyTypeError::new_err(format!(
                "pass {parameter}, or give retry_on_oom a batch_size to start from"
            ))
        };
        positive(&given().map_err(missing)?, parameter)
    }
}
