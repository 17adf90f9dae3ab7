//! Gathers every place that a path can start.

use pyo3::prelude::*;
use pyo3::types::PyString;
use rustc_hash::FxHashMap;

use super::{Notebook, SHADOWED, Slot, library, shell_state, threads};
use crate::base::Role;

/// `T` is an object before the walk, and a node after it.
pub struct Entry<T> {
    pub object: T,
    /// How a path from here begins, if not with the root's name.
    pub label: Option<String>,
}

pub struct Root<'py, T = Bound<'py, PyAny>> {
    pub role: Role,
    pub name: String,
    pub entries: Vec<Entry<T>>,
    /// The variables that a thread's code names: it may use them, but does not hold them.
    pub mentions: Vec<T>,
    /// Clearing all of these drops the root.
    pub slots: Vec<Slot<'py>>,
    /// A library's cache, which the user cannot look into as they can an output.
    pub is_cache: bool,
}

impl<T> Root<'_, T> {
    pub fn new(role: Role, name: impl Into<String>) -> Self {
        Self {
            role,
            name: name.into(),
            entries: Vec::new(),
            mentions: Vec::new(),
            slots: Vec::new(),
            is_cache: false,
        }
    }

    pub fn add(&mut self, object: T, label: Option<String>) {
        self.entries.push(Entry { object, label });
    }
}

#[derive(Default)]
pub struct Roots<'py> {
    pub roots: Vec<Root<'py>>,
    /// Namespaces and the shell's own objects. Nearly everything leads to them, so a path that
    /// went through one would make every variable hold every tensor.
    pub boundaries: Vec<Bound<'py, PyAny>>,
    /// Modules and their globals, which are boundaries too.
    pub modules: Vec<Bound<'py, PyAny>>,
}

impl<'py> Roots<'py> {
    pub fn gather(notebook: &Notebook<'py>, with_libraries: bool) -> PyResult<Self> {
        let mut this = Self::default();
        this.add_variables(notebook);
        shell_state::gather(notebook, &mut this)?;
        threads::gather(notebook, &mut this)?;
        library::gather(notebook, &mut this, with_libraries)?;
        this.roots.retain(|root| with_libraries || root.role != Role::Library);
        Ok(this)
    }

    /// `%run` copies a script's variables into the notebook, and the two copies go together.
    fn add_variables(&mut self, notebook: &Notebook<'py>) {
        let mut positions: FxHashMap<String, usize> = FxHashMap::default();
        for namespace in notebook.namespaces() {
            self.boundaries.push(namespace.clone().into_any());
            for (mut name, value) in notebook.variables_in(namespace) {
                let key = PyString::new(namespace.py(), &name).into_any();
                let slot = Slot::item(namespace, key, &value, None);
                match positions.get(&name).map(|&at| &mut self.roots[at]) {
                    Some(namesake) if namesake.entries[0].object.is(&value) => {
                        namesake.slots.push(slot);
                        continue;
                    }
                    Some(_) => name += SHADOWED,
                    None => _ = positions.insert(name.clone(), self.roots.len()),
                }
                let mut root = Root::new(Role::Variable, name);
                root.slots.push(slot);
                root.add(value, None);
                self.roots.push(root);
            }
        }
    }
}
