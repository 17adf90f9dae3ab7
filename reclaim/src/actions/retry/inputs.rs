//! Finds what a failed attempt may have used up, so that a second one would miss part of the data.

use std::collections::VecDeque;

use pyo3::prelude::*;
use pyo3::types::{
    PyDict, PyFloat, PyFunction, PyInt, PyIterator, PyList, PySet, PyString, PyType,
};
use rustc_hash::FxHashSet;

use crate::heap::{ancestry, class_name, cpython, defining_module, module_name, text, type_text};
use crate::notebook::bytecode::{Instruction, names_in};
use crate::notebook::is_installed;

const QUEUE_MODULES: [&str; 4] = ["queue", "_queue", "asyncio.queues", "multiprocessing.queues"];
/// Built-in types that only pass other objects on, and have no attributes to read.
const CARRIERS: [&str; 9] =
    ["list", "tuple", "dict", "set", "frozenset", "deque", "cell", "method", "partial"];

pub struct Inputs<'py> {
    function: Bound<'py, PyAny>,
    /// By name, with the length of each built-in container.
    arguments: Vec<(String, Bound<'py, PyAny>, Option<usize>)>,
}

impl<'py> Inputs<'py> {
    /// `call` is an `inspect.BoundArguments`. This runs on every call, so it searches nothing.
    pub fn before_call(function: &Bound<'py, PyAny>, call: &Bound<'py, PyAny>) -> PyResult<Self> {
        let arguments =
            call.getattr("arguments")?.cast_into::<PyDict>()?.iter().map(|(name, value)| {
                let length = length(&value);
                (text(&name).unwrap_or_default(), value, length)
            });
        Ok(Self { function: function.clone(), arguments: arguments.collect() })
    }

    /// Describes an argument that has shrunk, or a stream that the function can reach.
    pub fn used_up(&self) -> PyResult<Option<String>> {
        let mut pending = VecDeque::new();
        for (name, value, before) in &self.arguments {
            if length(value) < *before {
                return Ok(Some(format!("the {} in {name}", class_name(value))));
            }
            pending.push_back((name.clone(), value.clone()));
        }
        pending.push_back(("the function".into(), self.function.clone()));
        // Keeps each address in `seen` from being used again. Captured output may be readable.
        let sys = self.function.py().import("sys")?;
        let mut visited = vec![sys.getattr("stdout")?, sys.getattr("stderr")?];
        let mut seen: FxHashSet<_> = visited.iter().map(|it| it.as_ptr().addr()).collect();
        while let Some((name, object)) = pending.pop_front() {
            object.py().check_signals()?;
            if !seen.insert(object.as_ptr().addr()) {
                continue;
            }
            if is_stream(&object) {
                return Ok(Some(format!("the {} in {name}", class_name(&object))));
            }
            if object.is_instance_of::<PyFunction>() {
                pending.extend(variables_of(&object)?);
            } else {
                pending.extend(parts(&object)?.into_iter().map(|part| (name.clone(), part)));
            }
            visited.push(object);
        }
        Ok(None)
    }
}

fn length(value: &Bound<'_, PyAny>) -> Option<usize> {
    let is_container = value.is_exact_instance_of::<PyList>()
        || value.is_exact_instance_of::<PyDict>()
        || value.is_exact_instance_of::<PySet>()
        || value.get_type().fully_qualified_name().is_ok_and(|name| name == "collections.deque");
    is_container.then(|| value.len().ok()).flatten()
}

/// Whether reading it takes the items away: an iterator, a file open for reading, or a queue.
fn is_stream(object: &Bound<'_, PyAny>) -> bool {
    let modules: Vec<String> =
        ancestry(object).iter().map(|it| type_text(it, "__module__")).collect();
    if modules.iter().any(|module| module == "_io") {
        // A closed file raises here, and would raise in the next attempt too.
        return object.call_method0("readable").and_then(|it| it.is_truthy()).unwrap_or(false);
    }
    object.cast::<PyIterator>().is_ok()
        || modules.iter().any(|module| QUEUE_MODULES.contains(&module.as_str()))
}

/// The closure and defaults of a function, and the globals that it reads if it is the user's.
fn variables_of<'py>(function: &Bound<'py, PyAny>) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
    let (code, mut found) = (function.getattr("__code__")?, Vec::new());
    let globals = function.getattr("__globals__")?.cast_into::<PyDict>()?;
    if is_installed(function.py(), &module_name(&globals)) {
        // A library's decorator such as `no_grad()` may wrap a function of the user's.
        let wrapped = function.getattr_opt("__wrapped__")?;
        return Ok(wrapped.map(|inner| ("the function".into(), inner)).into_iter().collect());
    }
    for name in names_in(&code, Instruction::global_read)? {
        found.extend(globals.get_item(&name)?.map(|value| (name, value)));
    }
    let cells: Option<Vec<Bound<'py, PyAny>>> = function.getattr("__closure__")?.extract()?;
    let names: Vec<String> = code.getattr("co_freevars")?.extract()?;
    found.extend(names.into_iter().zip(cells.into_iter().flatten()));
    for defaults in ["__defaults__", "__kwdefaults__"] {
        found.push(("a default argument".into(), function.getattr(defaults)?));
    }
    Ok(found)
}

/// What code can read through `object`. A library's private attributes are its own business: a
/// `DataLoader` restarts the iterator that it keeps.
fn parts<'py>(object: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let py = object.py();
    if object.is_instance_of::<PyModule>() {
        return Ok(Vec::new());
    }
    let is_class = object.is_instance_of::<PyType>();
    let class = if is_class { object.clone() } else { object.get_type().into_any() };
    let is_users = defining_module(&class).is_some_and(|module| !is_installed(py, &module));
    let is_carrier = || {
        ancestry(object).iter().any(|base| CARRIERS.contains(&type_text(base, "__name__").as_str()))
    };
    if is_users || !is_class && is_carrier() {
        let referents = py.import("gc")?.call_method1("get_referents", (object,))?;
        return Ok(referents.try_iter()?.flatten().filter(may_lead_on).collect());
    }
    let attributes = cpython::instance_dict(object).into_iter().flatten();
    let public =
        attributes.filter(|(name, _)| text(name).is_some_and(|name| !name.starts_with('_')));
    Ok(public.map(|(_, value)| value).filter(may_lead_on).collect())
}

/// A data set may have millions of strings and numbers.
fn may_lead_on(object: &Bound<'_, PyAny>) -> bool {
    !(object.is_none()
        || object.is_exact_instance_of::<PyString>()
        || object.is_exact_instance_of::<PyInt>()
        || object.is_exact_instance_of::<PyFloat>())
}
