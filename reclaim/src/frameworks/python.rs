//! The interpreter's own memory: its memoised functions, and the C allocator beneath it.

use pyo3::prelude::*;

use super::{BoxedInspector, Caution, Framework, Notes, Registration};
use crate::heap::{Findings, Inspector, Kind, Pattern};

pub const MEMOISED: Kind = "functools.lru_cache";

struct Interpreter;
inventory::submit!(Registration(&Interpreter));

impl Framework for Interpreter {
    fn module(&self) -> &'static str {
        "builtins"
    }

    fn name(&self) -> &'static str {
        "Python"
    }

    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<Option<BoxedInspector<'py>>> {
        Ok(Some(Box::new(Memoised(py.import("functools")?.getattr("_lru_cache_wrapper")?.cast_into()?))))
    }

    #[allow(unsafe_code)]
    fn trim(&self, _py: Python<'_>, _caution: &Caution, _notes: &mut Notes) -> PyResult<()> {
        #[cfg(target_env = "gnu")]
        // SAFETY: it takes the allocator's own locks, and gives back only free pages.
        unsafe {
            libc::malloc_trim(0);
        }
        Ok(())
    }

    fn is_upstream(&self) -> bool {
        true
    }
}

/// Only marks the caches: the collector already sees what is in them.
struct Memoised<'py>(Bound<'py, pyo3::types::PyType>);

impl<'py> Inspector<'py> for Memoised<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        vec![(Pattern::Subclass(self.0.clone()), MEMOISED)]
    }

    fn inspect(&self, _kind: Kind, _object: &Bound<'py, PyAny>, _found: &mut Findings<'py>) -> PyResult<()> {
        Ok(())
    }
}
