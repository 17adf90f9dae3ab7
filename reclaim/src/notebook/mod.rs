//! The user's variables, the shell around them, and every other place that a path can start.

mod caller;
mod library;
mod outputs;
mod roots;
mod shell_state;
mod slot;
mod targets;
mod threads;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::heap::reflect::{imported, in_package, own_attribute, text};
pub use caller::Caller;
pub use library::{is_installed, is_standard};
pub use roots::{Entry, Role, Root, Roots};
pub use shell_state::{CELL_RESULT, LAST_TRACEBACK};
pub use slot::Slot;
pub use targets::{Target, split_names};
pub use threads::OtherThreads;

const SHELL_PACKAGES: [&str; 3] = ["IPython", "ipykernel", "google.colab"];

#[derive(Clone)]
pub struct Notebook<'py> {
    pub shell: Option<Bound<'py, PyAny>>,
    /// The shell's user namespace or, in a script, the caller's globals.
    pub names: Bound<'py, PyDict>,
}

impl<'py> Notebook<'py> {
    pub fn current(py: Python<'py>) -> PyResult<Self> {
        let shell = imported(py, "IPython.core.interactiveshell")
            .and_then(|module| {
                own_attribute(&module, "InteractiveShell")?.getattr("_instance").ok()
            })
            .filter(|shell| !shell.is_none());
        let names = match (&shell, py.import("sys")?.call_method0("_getframe")) {
            (Some(shell), _) => shell.getattr("user_ns")?,
            (None, Ok(caller)) => caller.getattr("f_globals")?,
            // Called by the interpreter itself, as from `atexit`.
            (None, Err(_)) => py.import("__main__")?.dict().into_any(),
        };
        Ok(Self { shell, names: names.cast_into()? })
    }

    /// What the shell itself has put among the user's names.
    pub fn hidden_names(&self) -> Option<Bound<'py, PyDict>> {
        self.shell.as_ref()?.getattr("user_ns_hidden").ok()?.cast_into().ok()
    }

    pub fn is_shells_name(&self, name: &str) -> bool {
        let hidden = self.hidden_names().and_then(|hidden| hidden.get_item(name).ok()?);
        hidden
            .zip(self.names.get_item(name).ok().flatten())
            .is_some_and(|(hidden, value)| hidden.is(value))
    }

    /// The user's variables: everything in the namespace but the output history.
    pub fn variables(&self) -> Vec<(String, Bound<'py, PyAny>)> {
        let hidden = self.hidden_names();
        let named = self.names.iter().filter_map(|(name, value)| Some((text(&name)?, value)));
        named.filter(|(name, value)| !outputs::is_history(hidden.as_ref(), name, value)).collect()
    }

    pub fn free_command(&self) -> &'static str {
        if self.shell.is_some() { "%vram free" } else { "reclaim.free_all()" }
    }

    /// The line that would run `action` on these variables, in the form that fits the caller.
    pub fn command(&self, action: &str, names: &[&str]) -> String {
        match self.shell {
            Some(_) => format!("%vram {action} {}", names.join(" ")),
            None => format!("reclaim.{action}(\"{}\")", names.join("\", \"")),
        }
    }
}

fn is_shell_module(name: &str) -> bool {
    SHELL_PACKAGES.iter().any(|package| in_package(name, package))
}
