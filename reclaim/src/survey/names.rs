//! What running code could come to use: all that it holds, and the globals that its functions
//! name, followed through the functions that those lead to.

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFunction, PyType};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Survey;
use crate::heap::{Node, cpython, module_name, type_text};
use crate::notebook::{is_installed, is_standard};

impl<'py> Survey<'py> {
    /// The nodes that code which starts with `from` can hold or name.
    pub fn reach_by_name(&self, from: impl Iterator<Item = Node>) -> FixedBitSet {
        let heap = &self.heap;
        let mut origins = Origins {
            py: heap.py(),
            installed: FxHashMap::default(),
            classes: FxHashMap::default(),
        };
        let mut reached = FixedBitSet::with_capacity(heap.len());
        // A look at the variables alone has not met the functions of the user's other modules.
        let mut unwalked = FxHashSet::default();
        let mut pending = from.map(|node| heap.object(node).clone()).collect_vec();
        while let Some(object) = pending.pop() {
            let node = heap.node_of(&object);
            let is_new = match node {
                Some(node) => !heap.is_boundary(node) && !reached.put(node as usize),
                None => unwalked.insert(object.as_ptr().addr()),
            };
            if !is_new {
                continue;
            }
            if let Ok(function) = object.cast::<PyFunction>() {
                pending.extend(origins.globals_named_by(function).unwrap_or_default());
            }
            for &child in node.map_or(&[][..], |node| heap.children(node)) {
                let object = heap.object(child);
                if self.ownership.enters(heap, child) || origins.may_lead_to_user_code(object) {
                    pending.push(object.clone());
                }
            }
        }
        reached
    }
}

/// Tells the user's code from libraries'.
struct Origins<'py> {
    py: Python<'py>,
    installed: FxHashMap<String, bool>,
    /// By a class's address, whether its instances are entered.
    classes: FxHashMap<usize, bool>,
}

impl<'py> Origins<'py> {
    fn is_users(&mut self, module: String) -> bool {
        !*self.installed.entry(module).or_insert_with_key(|module| is_installed(self.py, module))
    }

    /// A library's objects lead to the whole kernel, so only Python's own and the user's are entered.
    fn may_lead_to_user_code(&mut self, object: &Bound<'py, PyAny>) -> bool {
        if object.is_instance_of::<PyType>() {
            return self.is_users(type_text(object, "__module__"));
        }
        let class = object.get_type_ptr().addr();
        if !self.classes.contains_key(&class) {
            let module = type_text(object.get_type().as_any(), "__module__");
            let is_entered = is_standard(self.py, &module) || self.is_users(module);
            self.classes.insert(class, is_entered);
        }
        self.classes[&class]
    }

    /// With those that it names in the user's other modules, as in `utils.record()`.
    fn globals_named_by(
        &mut self,
        function: &Bound<'py, PyFunction>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let globals = function.getattr("__globals__")?.cast_into::<PyDict>()?;
        if !self.is_users(module_name(&globals)) {
            return Ok(Vec::new());
        }
        let (mut names, mut codes) = (Vec::new(), vec![function.getattr("__code__")?]);
        while let Some(code) = codes.pop() {
            names.extend(code.getattr("co_names")?.try_iter()?.flatten());
            let constants = code.getattr("co_consts")?.try_iter()?.flatten();
            codes.extend(constants.filter(|constant| constant.get_type().is(code.get_type())));
        }
        let (mut found, mut namespaces, mut next) = (Vec::new(), vec![globals], 0);
        while let Some(namespace) = namespaces.get(next).cloned() {
            next += 1;
            for value in names.iter().filter_map(|name| namespace.get_item(name).ok()?) {
                if !value.is_instance_of::<PyModule>() {
                    found.push(value);
                } else if let Some(inner) = cpython::instance_dict(&value)
                    && !namespaces.iter().any(|known| known.is(&inner))
                    && self.is_users(module_name(&inner))
                {
                    namespaces.push(inner);
                }
            }
        }
        Ok(found)
    }
}
