//! The decorator `retry_on_oom`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use crate::actions::retry::{Policy, Retry, positive};
use crate::base::catch_panics;
use crate::heap::text;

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
    let policy = Bound::new(py, Decorator(Policy { parameter, first_size, floor }))?.into_any();
    function.map_or(Ok(policy.clone()), |function| policy.call1((function,)))
}

#[pyclass(frozen, module = "reclaim")]
struct Decorator(Policy);

#[pymethods]
impl Decorator {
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
        if !signature.getattr("parameters")?.contains(&self.0.parameter)? {
            return Err(PyTypeError::new_err(format!(
                "the function has no parameter {:?}. Add it, or give the name of the one to shrink, as in retry_on_oom(batch_size=\"n\")",
                self.0.parameter
            )));
        }
        let retrying = Retrying {
            retry: Retry::new(self.0.clone()),
            function: function.clone().unbind(),
            signature: signature.unbind(),
        };
        py.import("functools")?.call_method1("update_wrapper", (retrying, function))
    }
}

#[pyclass(frozen, dict, module = "reclaim")]
pub struct Retrying {
    retry: Retry,
    function: Py<PyAny>,
    signature: Py<PyAny>,
}

#[pymethods]
impl Retrying {
    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = arguments.py();
        let call = self.signature.bind(py).call_method("bind_partial", arguments, keywords)?;
        catch_panics(|| self.retry.call(self.function.bind(py), &call))
    }

    /// The size of the last call that succeeded.
    #[getter]
    fn batch_size(&self) -> Option<u64> {
        self.retry.last_size()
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
