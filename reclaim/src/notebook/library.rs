//! Imported modules: each is a root of its own.

use std::path::Path;

use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::{Notebook, Root, Roots};
use crate::base::{Role, all_modules, imported};
use crate::heap::{cpython, own_attribute, text};

/// Runs last, and leaves out the namespaces that an earlier step has already taken apart.
pub fn gather<'py>(
    notebook: &Notebook<'py>,
    roots: &mut Roots<'py>,
    as_roots: bool,
) -> PyResult<()> {
    let modules = all_modules(notebook.names.py())?;
    let mut taken: FxHashSet<_> = roots.boundaries.iter().map(Bound::as_ptr).collect();
    for (name, module) in &modules {
        let Some(globals) = cpython::instance_dict(&module) else { continue };
        roots.modules.push(module);
        if taken.insert(globals.as_ptr()) {
            roots.modules.push(globals.clone().into_any());
            if as_roots {
                let mut root = Root::new(Role::Library, text(&name).unwrap_or_default());
                root.add(globals.into_any(), None);
                roots.roots.push(root);
            }
        }
    }
    roots.modules.push(modules.into_any());
    Ok(())
}

pub fn is_standard(py: Python<'_>, module: &str) -> bool {
    let package = module.split('.').next().unwrap_or(module);
    py.import("sys")
        .and_then(|sys| sys.getattr("stdlib_module_names")?.contains(package))
        .unwrap_or(false)
}

/// Whether the module came with Python or from a package index, and so is not the user's own code.
pub fn is_installed(py: Python<'_>, module: &str) -> bool {
    let file = imported(py, module).and_then(|module| text(&own_attribute(&module, "__file__")?));
    let in_packages = |file: String| {
        Path::new(&file).iter().any(|part| part == "site-packages" || part == "dist-packages")
    };
    module != "__main__" && (is_standard(py, module) || file.is_some_and(in_packages))
}
