//! Deleting the local variables of a function that is still running.

use pyo3::basic::CompareOp;
use pyo3::exceptions::PyUnboundLocalError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::bytecode::Bytecode;
use crate::heap::locals;

/// When the values of deleted locals lose the frame's reference.
#[derive(PartialEq)]
pub enum Deletion {
    Now,
    OnReturn,
}

/// The frame's locals that have a value.
pub fn bound_locals<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
    let mut found = locals(frame)?;
    found.retain(|(_, value)| !value.is_instance_of::<Deleted>());
    Ok(found)
}

/// Python cannot unbind a local from outside, so each gets a marker that raises when it is used.
/// `frame` must be leaving a `with` block that assigns all of `names`.
pub fn delete_locals(frame: &Bound<'_, PyAny>, names: &[String]) -> PyResult<Deletion> {
    if names.is_empty() {
        return Ok(Deletion::Now);
    }
    let (py, overwritten_before) = (frame.py(), overwritten(frame)?.map_or(0, |kept| kept.len()));
    let mapping = frame.getattr("f_locals")?;
    names.iter().try_for_each(|name| mapping.set_item(name, Deleted { name: name.clone() }))?;
    // Before Python 3.13 that changed only a snapshot.
    if mapping.is_exact_instance_of::<PyDict>() {
        let ctypes = py.import("ctypes")?;
        let frame = ctypes.call_method1("py_object", (frame,))?;
        ctypes.getattr("pythonapi")?.call_method1("PyFrame_LocalsToFast", (frame, 0))?;
    }
    drop(mapping);
    // Reading the locals empties the snapshot, which would pin the others.
    locals(frame)?;
    let_go_of_overwritten(frame, overwritten_before)
}

/// From Python 3.14, a frame keeps each value that is overwritten through `f_locals`, in case its
/// stack has borrowed the reference. They are in the only tuple that the frame refers to.
fn overwritten<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyTuple>>> {
    if frame.py().version_info() < (3, 14) {
        return Ok(None);
    }
    let referents = frame.py().import("gc")?.call_method1("get_referents", (frame,))?;
    Ok(referents.try_iter()?.flatten().find_map(|referent| referent.cast_into().ok()))
}

/// The compiler borrows a local only within a basic block, and not across an assignment to it.
/// So at the end of a block that assigned it, nothing but a pending `return` can have borrowed it.
#[allow(unsafe_code)]
fn let_go_of_overwritten(frame: &Bound<'_, PyAny>, first: usize) -> PyResult<Deletion> {
    let py = frame.py();
    let is_proven = py.version_info() < (3, 15);
    if overwritten(frame)?.is_none() {
        return Ok(Deletion::Now);
    }
    if !is_proven || !Bytecode::of(&frame.getattr("f_code")?)?.exits_without_a_value(frame)? {
        return Ok(Deletion::OnReturn);
    }
    let Some(kept) = overwritten(frame)? else { return Ok(Deletion::Now) };
    // Held until the tuple is done with, so that no finalizer runs in between.
    let values: Vec<_> = kept.iter().skip(first).collect();
    let (tuple, positions) = (kept.as_ptr(), first..kept.len());
    drop(kept);
    for position in positions {
        // SAFETY: the frame keeps the tuple alive, and no Python code runs in this loop. The call
        // checks the position and that the tuple has one owner, and takes over the new reference.
        if unsafe { ffi::PyTuple_SetItem(tuple, position as isize, py.None().into_ptr()) } != 0 {
            drop(PyErr::take(py));
            return Ok(Deletion::OnReturn);
        }
    }
    drop(values);
    Ok(Deletion::Now)
}

/// It defines what every object would otherwise answer. Other operations raise `TypeError`.
#[pyclass(frozen, name = "DeletedByScope", module = "reclaim")]
struct Deleted {
    name: String,
}

impl Deleted {
    fn refuse<T>(&self) -> PyResult<T> {
        Err(PyUnboundLocalError::new_err(format!(
            "{0} was deleted at the end of its scope; to keep it, use scope(keep=\"{0}\")",
            self.name
        )))
    }
}

#[pymethods]
impl Deleted {
    fn __repr__(&self) -> String {
        format!("<{}, deleted by scope()>", self.name)
    }

    fn __bool__(&self) -> PyResult<bool> {
        self.refuse()
    }

    fn __richcmp__(&self, _other: &Bound<'_, PyAny>, _operator: CompareOp) -> PyResult<bool> {
        self.refuse()
    }

    fn __hash__(&self) -> PyResult<isize> {
        self.refuse()
    }

    fn __str__(&self) -> PyResult<String> {
        self.refuse()
    }

    fn __getattr__(&self, _name: &str) -> PyResult<()> {
        self.refuse()
    }

    fn __getitem__(&self, _key: &Bound<'_, PyAny>) -> PyResult<()> {
        self.refuse()
    }

    #[pyo3(signature = (*_arguments, **_keywords))]
    fn __call__(
        &self,
        _arguments: &Bound<'_, PyTuple>,
        _keywords: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        self.refuse()
    }
}
