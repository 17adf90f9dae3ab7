//! The interpreter's own memory: its memoised functions, its buffers, and the C allocator beneath it.

use pyo3::prelude::*;

use super::{BoxedInspector, Caution, Framework, Notes, Registration};
use crate::heap::reflect::{imported, own_attribute};
use crate::heap::{Kind, Marker};

pub const MEMOISED: Kind = "functools.lru_cache";
/// Writable memory that another object can borrow.
pub const RAW_BUFFER: Kind = "raw buffer";
const MARKED: [(&str, &str, Kind); 6] = [
    ("functools", "_lru_cache_wrapper", MEMOISED),
    ("builtins", "bytearray", RAW_BUFFER),
    ("builtins", "memoryview", RAW_BUFFER),
    ("array", "array", RAW_BUFFER),
    ("mmap", "mmap", RAW_BUFFER),
    ("ctypes", "Array", RAW_BUFFER),
];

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
        let classes = MARKED.iter().filter_map(|&(module, name, kind)| {
            Some((own_attribute(imported(py, module)?.as_any(), name)?.cast_into().ok()?, kind))
        });
        Ok(Some(Box::new(Marker(classes.collect()))))
    }

    fn trim(&self, _py: Python<'_>, _caution: &Caution, _notes: &mut Notes) -> PyResult<()> {
        crate::malloc::trim();
        Ok(())
    }

    fn is_upstream(&self) -> bool {
        true
    }
}
