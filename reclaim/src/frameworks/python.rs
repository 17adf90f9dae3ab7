//! The interpreter's own memory: its memoised functions, its buffers, and the C allocator beneath it.

use pyo3::prelude::*;

use super::{BoxedInspector, Framework, Hazards, Registration};
use crate::base::notes::Notes;
use crate::base::place::Place;
use crate::heap::reflect::{imported, own_attribute};
use crate::heap::{HolderId, Kind, Marker};
use crate::notebook::{Role, Slot};
use crate::survey::{Survey, lru_caches};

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

    /// A library's `lru_cache` may be cleared if it would refill with the same results.
    fn adopt_caches(&self, survey: &mut Survey<'_>) -> PyResult<()> {
        for id in survey.ids() {
            if let Some(cache) = lru_caches::held_by(survey, id)
                && survey.holder(id).role == Role::Library
                && lru_caches::is_stateless(survey, cache)?
            {
                let holder = &mut survey.holders[id as usize];
                holder.role = Role::Hidden;
                holder.slots.push(Slot::method(survey.heap.object(cache).clone(), "cache_clear"));
            }
        }
        Ok(())
    }

    fn advise(&self, survey: &Survey<'_>, id: HolderId, _: Place) -> PyResult<Option<String>> {
        let holder = survey.holder(id);
        Ok(lru_caches::held_by(survey, id).map(|_| {
            let call = match (&holder.entries[0].label, holder.role) {
                (Some(function), _) => format!("{function}.cache_clear()"),
                (None, Role::Variable) => format!("{}.cache_clear()", holder.name),
                (None, _) => "its cache_clear()".into(),
            };
            format!("its results may hold state; {call} drops them")
        }))
    }

    fn trim(&self, _py: Python<'_>, _caution: &Hazards, _notes: &mut Notes) -> PyResult<()> {
        crate::base::malloc::trim();
        Ok(())
    }

    fn is_upstream(&self) -> bool {
        true
    }
}
