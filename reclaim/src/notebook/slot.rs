//! One reference that can be dropped.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

/// A slot remembers only the address of its value, and is left alone if that has changed.
pub enum Slot<'py> {
    Item {
        dict: Bound<'py, PyDict>,
        key: Bound<'py, PyAny>,
        address: usize,
        replacement: Option<Bound<'py, PyAny>>,
    },
    Element {
        list: Bound<'py, PyList>,
        address: usize,
    },
    /// Whatever this call drops, such as `cache_clear`.
    Call(Box<dyn Fn() -> PyResult<()> + 'py>),
}

impl<'py> Slot<'py> {
    /// `dict[key]`, which becomes `replacement` or, with none, is deleted.
    pub fn item(
        dict: &Bound<'py, PyDict>,
        key: Bound<'py, PyAny>,
        value: &Bound<'py, PyAny>,
        replacement: Option<Bound<'py, PyAny>>,
    ) -> Self {
        Self::Item { dict: dict.clone(), key, address: value.as_ptr().addr(), replacement }
    }

    pub fn method(object: Bound<'py, PyAny>, name: &'static str) -> Self {
        Self::Call(Box::new(move || object.call_method0(name).map(drop)))
    }

    pub fn clear(&self) -> PyResult<()> {
        match self {
            Self::Item { dict, key, address, replacement } => {
                match (dict.get_item(key)?, replacement) {
                    (Some(value), Some(replacement)) if value.as_ptr().addr() == *address => {
                        dict.set_item(key, replacement)
                    }
                    (Some(value), None) if value.as_ptr().addr() == *address => dict.del_item(key),
                    _ => Ok(()),
                }
            }
            Self::Element { list, address } => {
                match list.iter().position(|item| item.as_ptr().addr() == *address) {
                    Some(index) => list.del_item(index),
                    None => Ok(()),
                }
            }
            Self::Call(call) => call(),
        }
    }
}
