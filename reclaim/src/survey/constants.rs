//! Tells values that carry no state, and so can be computed again, from all others.

use pyo3::prelude::*;
use pyo3::types::{PyFrozenSet, PyTuple};

use crate::frameworks::torch::is_unwritten_tensor;
use crate::heap::raw;
use crate::heap::reflect::{
    Getter, ancestry, defining_module, definition_text, imported, own_attribute, type_text,
};

/// By module and name. A subclass may add state, so it does not count.
const IMMUTABLE_TYPES: [(&str, &str); 15] = [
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
    ("torch", "dtype"),
    ("torch", "device"),
    ("jaxlib._jax", "ArrayImpl"),
    ("jaxlib.xla_extension", "ArrayImpl"),
    ("tensorflow.python.framework.ops", "EagerTensor"),
];
const TYPING_MODULES: [&str; 2] = ["typing", "typing_extensions"];
const DEEPEST_NESTING: usize = 8;

/// What cannot be inspected is not a constant.
pub fn is_constant(value: &Bound<'_, PyAny>) -> bool {
    check(value, DEEPEST_NESTING).unwrap_or(false)
}

fn check(value: &Bound<'_, PyAny>, depth: usize) -> PyResult<bool> {
    let has_attributes = || raw::instance_dict(value).is_some_and(|dict| !dict.is_empty());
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
    match (module.as_str(), name.as_str()) {
        ("torch", "Tensor") => Ok(!has_attributes() && is_unwritten_tensor(value)?),
        ("numpy", "ndarray") => is_read_only_array(value),
        ("numpy" | "numpy.dtypes", _) => Ok(is_numpy_scalar_or_dtype(value)),
        known => Ok(IMMUTABLE_TYPES.contains(&known)
            || TYPING_MODULES.contains(&known.0)
            || is_defined_in_its_module(value)),
    }
}

/// NumPy keeps no record of writes.
fn is_read_only_array(array: &Bound<'_, PyAny>) -> PyResult<bool> {
    let get = |name| Getter::new(array.get_type().as_any(), name)?.get(array);
    Ok(!get("flags")?.getattr("writeable")?.is_truthy()?
        && !get("dtype")?.getattr("hasobject")?.is_truthy()?
        && get("base")?.is_none())
}

fn is_numpy_scalar_or_dtype(value: &Bound<'_, PyAny>) -> bool {
    let is_one = |class| ["number", "bool", "dtype"].contains(&&*type_text(class, "__name__"));
    ancestry(value).iter().any(is_one)
}

/// Such a class or function outlives any cache, unlike one that a factory has made.
fn is_defined_in_its_module(value: &Bound<'_, PyAny>) -> bool {
    let find = || {
        let module = imported(value.py(), &defining_module(value)?)?;
        own_attribute(&module, &definition_text(value, "__name__")?)
    };
    find().is_some_and(|defined| defined.is(value))
}
