//! Tells values that carry no state, and so can be computed again, from all others.

use pyo3::prelude::*;
use pyo3::types::{PyFrozenSet, PyTuple};

use super::HeapHooks;
use crate::base::{imported, registry};
use crate::heap::{cpython, defining_module, definition_text, own_attribute, type_text};

/// By module and name. A subclass may add state, so it does not count.
const IMMUTABLE_TYPES: [(&str, &str); 10] = [
    ("builtins", "NoneType"),
    ("builtins", "bool"),
    ("builtins", "int"),
    ("builtins", "float"),
    ("builtins", "complex"),
    ("builtins", "str"),
    ("builtins", "bytes"),
    ("builtins", "range"),
    ("types", "GenericAlias"),
    ("types", "UnionType"),
];
const TYPING_MODULES: [&str; 2] = ["typing", "typing_extensions"];
const DEEPEST_NESTING: usize = 8;

/// What cannot be inspected is not a constant.
pub fn is_constant(value: &Bound<'_, PyAny>) -> bool {
    check(value, DEEPEST_NESTING).unwrap_or(false)
}

fn check(value: &Bound<'_, PyAny>, depth: usize) -> PyResult<bool> {
    let has_attributes = || cpython::instance_dict(value).is_some_and(|dict| !dict.is_empty());
    let items: Option<Vec<_>> = match value.cast::<PyTuple>() {
        Ok(tuple) => Some(tuple.iter().collect()),
        Err(_) => value.cast_exact::<PyFrozenSet>().ok().map(|set| set.iter().collect()),
    };
    if let Some(items) = items {
        let is_one = |item| check(item, depth - 1).unwrap_or(false);
        return Ok(depth > 0 && !has_attributes() && items.iter().all(is_one));
    }
    let class = value.get_type().into_any();
    let (module, name) = (type_text(&class, "__module__"), type_text(&class, "__name__"));
    let class = (module.as_str(), name.as_str());
    let mut frameworks = registry::active::<dyn HeapHooks>(value.py());
    Ok(IMMUTABLE_TYPES.contains(&class)
        || TYPING_MODULES.contains(&class.0)
        || is_defined_in_its_module(value)
        || !has_attributes() && frameworks.any(|it| it.is_constant(value, class).unwrap_or(false)))
}

/// Such a class or function outlives any cache, unlike one that a factory has made.
fn is_defined_in_its_module(value: &Bound<'_, PyAny>) -> bool {
    let find = || {
        let module = imported(value.py(), &defining_module(value)?)?;
        own_attribute(&module, &definition_text(value, "__name__")?)
    };
    find().is_some_and(|defined| defined.is(value))
}
