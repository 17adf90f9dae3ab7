//! The output history. One result sits in up to eight places, which must go together.

use indexmap::IndexMap;
use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::{Root, Slot};
use crate::base::Role;

/// `_`, `__`, `___` or `_12`.
pub fn is_output_name(name: &str) -> bool {
    is_underscores(name) || cell_number(name).is_some()
}

pub fn is_underscores(name: &str) -> bool {
    matches!(name, "_" | "__" | "___")
}

pub fn cell_number(name: &str) -> Option<u64> {
    name.strip_prefix('_')?.parse().ok()
}

/// Whether the shell bound this name, and not the user, who may well call a variable `_`.
pub fn is_history(
    hidden_names: Option<&Bound<'_, PyDict>>,
    name: &str,
    value: &Bound<'_, PyAny>,
) -> bool {
    is_output_name(name)
        && hidden_names
            .and_then(|hidden| hidden.get_item(name).ok()?)
            .is_some_and(|own| own.is(value))
}

/// By the result's address: its root, and the cells that showed it.
#[derive(Default)]
pub struct Outputs<'py>(IndexMap<usize, (Root<'py>, Vec<u64>)>);

impl<'py> Outputs<'py> {
    pub fn contains(&self, value: &Bound<'py, PyAny>) -> bool {
        self.0.contains_key(&value.as_ptr().addr())
    }

    /// Records that `slot` holds `value`.
    pub fn add(&mut self, value: &Bound<'py, PyAny>, slot: Slot<'py>, cell: Option<u64>) {
        let (root, cells) = self.entry(value);
        cells.extend(cell);
        root.slots.push(slot);
    }

    /// Records that `slot` holds `wrapper`, which holds `value`.
    pub fn add_wrapped(
        &mut self,
        value: &Bound<'py, PyAny>,
        wrapper: Bound<'py, PyAny>,
        slot: Slot<'py>,
    ) {
        self.add(value, slot, None);
        self.entry(value).0.add(wrapper, None);
    }

    fn entry(&mut self, value: &Bound<'py, PyAny>) -> &mut (Root<'py>, Vec<u64>) {
        self.0.entry(value.as_ptr().addr()).or_insert_with(|| {
            let mut root = Root::new(Role::Hidden, "an old output");
            root.add(value.clone(), None);
            (root, Vec::new())
        })
    }

    pub fn into_roots(self) -> impl Iterator<Item = Root<'py>> {
        self.0.into_values().map(|(mut root, cells)| {
            if !cells.is_empty() {
                root.name = cells.iter().unique().map(|cell| format!("Out[{cell}]")).join(" = ");
            }
            root
        })
    }
}
