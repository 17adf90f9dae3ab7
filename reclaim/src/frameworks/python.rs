//! The interpreter's own memory: its memoised functions, and the C allocator beneath it.

use pyo3::prelude::*;

use super::{BoxedInspector, Caution, Framework, Notes, Registration};
use crate::heap::{Kind, Marker};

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
        let class = py.import("functools")?.getattr("_lru_cache_wrapper")?;
        Ok(Some(Box::new(Marker(class.cast_into()?, MEMOISED))))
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
