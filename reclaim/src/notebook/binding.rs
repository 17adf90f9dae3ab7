//! Remembers variables without keeping their values alive, and without mistaking a later variable
//! of the same name for them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple, PyWeakrefMethods, PyWeakrefReference};

use super::Notebook;

/// A set of variables, each of which leaves it when it is deleted or assigned again.
pub struct Bindings(Mutex<BTreeMap<String, Arc<Binding>>>);

impl Bindings {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn insert(&self, notebook: &Notebook<'_>, name: &str) -> PyResult<()> {
        for namespace in notebook.namespaces() {
            if let Some(value) = namespace.get_item(name)? {
                let binding = Arc::new(Binding::new(namespace, name, &value)?);
                self.0.lock().insert(name.to_owned(), binding);
                break;
            }
        }
        Ok(())
    }

    pub fn remove(&self, names: &BTreeSet<String>) {
        self.0.lock().retain(|name, _| !names.contains(name));
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// The names that still mean, to the caller, the variable and the value that were inserted.
    pub fn names(&self, notebook: &Notebook<'_>) -> BTreeSet<String> {
        // A copy, so that Python is not called under the lock.
        let bindings = self.0.lock().clone();
        let (mut names, mut reassigned) = (BTreeSet::new(), BTreeSet::new());
        for (name, binding) in bindings {
            let visible = notebook.namespaces().find_map(|namespace| entry(namespace, &name));
            match visible.filter(|(key, _)| key.is(&binding.key)) {
                Some((_, value)) if binding.value.is(&value) => names.insert(name),
                Some(_) => reassigned.insert(name),
                None => continue,
            };
        }
        self.remove(&reassigned);
        names
    }
}

struct Binding {
    /// A dict keeps its key object through assignments, and code assigns with the interned name.
    /// So a key that is not interned is there for exactly as long as the variable is not deleted.
    key: Py<PyAny>,
    /// While this lives, `key` cannot become the interned one.
    _interned: Py<PyString>,
    value: Identity,
}

impl Binding {
    fn new(namespace: &Bound<'_, PyDict>, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, identity) = (namespace.py(), Identity::of(value));
        let interned = PyString::intern(py, name);
        let key = match entry(namespace, name) {
            Some((key, _)) if !key.is(&interned) => key,
            _ => {
                // Joining makes a new object even for one letter, which is otherwise shared.
                let key = PyString::new(py, "").call_method1("join", ((name, ""),))?;
                namespace.del_item(name)?;
                namespace.set_item(&key, value)?;
                key
            }
        };
        Ok(Self { key: key.unbind(), _interned: interned.unbind(), value: identity })
    }
}

/// The key object and the value under `name`.
fn entry<'py>(
    namespace: &Bound<'py, PyDict>,
    name: &str,
) -> Option<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    namespace.iter().find(|(key, _)| key.cast::<PyString>().is_ok_and(|key| key == name))
}

struct Identity {
    address: usize,
    witness: Witness,
}

/// Tells an object from a later one at its address.
enum Witness {
    Weak(Py<PyWeakrefReference>),
    /// Lists, tuples and dicts take no weak reference, so the addresses of types must do.
    Types {
        own: usize,
        first_item: Option<usize>,
    },
}

impl Identity {
    fn of(value: &Bound<'_, PyAny>) -> Self {
        let witness = match PyWeakrefReference::new(value) {
            Ok(reference) => Witness::Weak(reference.unbind()),
            Err(_) => Witness::Types {
                own: value.get_type_ptr().addr(),
                first_item: first_item_type(value),
            },
        };
        Self { address: value.as_ptr().addr(), witness }
    }

    fn is(&self, value: &Bound<'_, PyAny>) -> bool {
        self.address == value.as_ptr().addr()
            && match &self.witness {
                Witness::Weak(reference) => reference.bind(value.py()).upgrade().is_some(),
                Witness::Types { own, first_item } => {
                    *own == value.get_type_ptr().addr()
                        && (first_item.is_none() || *first_item == first_item_type(value))
                }
            }
    }
}

fn first_item_type(container: &Bound<'_, PyAny>) -> Option<usize> {
    let item = if let Ok(list) = container.cast::<PyList>() {
        list.iter().next()
    } else if let Ok(tuple) = container.cast::<PyTuple>() {
        tuple.iter().next()
    } else {
        container.cast::<PyDict>().ok()?.iter().next().map(|(_, value)| value)
    };
    Some(item?.get_type_ptr().addr())
}
