//! Running frames, which hold their locals where no traversal can see them.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::library::is_standard;
use super::{Notebook, Role, Root, Roots, is_shell_module};
use crate::heap::reflect::{
    Thread, function_name, in_package, locals, own_attribute, stack, text, threads,
};

/// Where a kernel's own threads wait.
const MESSAGING_PACKAGES: [&str; 4] = ["zmq", "tornado", "debugpy", "prompt_toolkit"];

pub fn gather<'py>(notebook: &Notebook<'py>, roots: &mut Roots<'py>) -> PyResult<()> {
    let py = notebook.names.py();
    let (sys, threading) = (py.import("sys")?, py.import("threading")?);

    let known = threading.getattr("_active")?;
    for Thread { id, is_ours, innermost } in threads(py)? {
        let name =
            known.get_item(id).ok().and_then(|thread| text(&own_attribute(&thread, "_name")?));
        let role = match is_ours {
            true => Role::Caller,
            false => Role::Thread { busy: !is_waiting(py, &module_of(&innermost)?) },
        };
        let mut root =
            Root::new(role, format!("thread {}", name.unwrap_or_else(|| id.to_string())));
        for frame in stack(innermost) {
            if !is_shell_module(&module_of(&frame)?) {
                add_frame(notebook, &frame, &mut root)?;
            }
        }
        if role == Role::Caller {
            let label = format!("{} -> the error being handled", root.name);
            root.add(sys.call_method0("exc_info")?.get_item(1)?, Some(label));
        }
        roots.roots.push(root);
    }
    roots.roots.push(context_variables(py)?);
    Ok(())
}

/// The interpreter keeps their values with the running thread, and not in the variables.
fn context_variables(py: Python<'_>) -> PyResult<Root<'_>> {
    let mut root = Root::new(Role::Library, "contextvars");
    for entry in
        py.import("contextvars")?.call_method0("copy_context")?.call_method0("items")?.try_iter()?
    {
        let (variable, value): (Bound<'_, PyAny>, _) = entry?.extract()?;
        let name = text(&variable.getattr("name")?).unwrap_or_default();
        root.add(value, Some(format!("ContextVar({name:?})")));
    }
    Ok(root)
}

fn add_frame<'py>(
    notebook: &Notebook<'py>,
    frame: &Bound<'py, PyAny>,
    root: &mut Root<'py>,
) -> PyResult<()> {
    let start = format!("{} -> {}()", root.name, function_name(frame)?);
    for (name, value) in locals(frame)? {
        root.add(value, Some(format!("{start}: {name}")));
    }
    let globals = frame.getattr("f_globals")?.cast_into::<PyDict>()?;
    for name in frame.getattr("f_code")?.getattr("co_names")?.try_iter()? {
        root.mentions.extend(globals.get_item(name?)?);
    }
    if !globals.is(&notebook.names) {
        root.add(globals.into_any(), Some(format!("{start}: globals()")));
    }
    Ok(())
}

fn module_of(frame: &Bound<'_, PyAny>) -> PyResult<String> {
    let name = frame.getattr("f_globals")?.cast_into::<PyDict>()?.get_item("__name__")?;
    Ok(name.as_ref().and_then(text).unwrap_or_default())
}

fn is_waiting(py: Python<'_>, module: &str) -> bool {
    is_standard(py, module)
        || is_shell_module(module)
        || MESSAGING_PACKAGES.iter().any(|package| in_package(module, package))
}
