//! Python's own memoised functions and buffers.

use pyo3::prelude::*;

use super::{BoxedInspector, HeapHooks, HolderHooks, Survey, lru_caches};
use crate::base::{Place, Provider, Role, imported};
use crate::heap::{HolderId, Kind, Marker, own_attribute};
use crate::notebook::Slot;

pub const MEMOISED: Kind = Kind { module: "functools", name: "lru_cache" };
/// Writable memory that another object can borrow.
const RAW_BUFFER: Kind = Kind { module: "raw", name: "buffer" };
const MARKED: [(&str, &str, Kind); 6] = [
    ("functools", "_lru_cache_wrapper", MEMOISED),
    ("builtins", "bytearray", RAW_BUFFER),
    ("builtins", "memoryview", RAW_BUFFER),
    ("array", "array", RAW_BUFFER),
    ("mmap", "mmap", RAW_BUFFER),
    ("ctypes", "Array", RAW_BUFFER),
];

struct Builtins;
register!(Builtins as Provider::built_in("Python") => HeapHooks, HolderHooks);

impl HeapHooks for Builtins {
    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<BoxedInspector<'py>> {
        let classes = MARKED.iter().filter_map(|&(module, name, kind)| {
            Some((own_attribute(imported(py, module)?.as_any(), name)?.cast_into().ok()?, kind))
        });
        Ok(Box::new(Marker(classes.collect())))
    }
}

impl HolderHooks for Builtins {
    /// A library's `lru_cache` may be cleared if it would refill with the same results.
    fn adopt_caches(&self, survey: &mut Survey<'_>) -> PyResult<()> {
        for id in survey.ids() {
            if let Some(cache) = lru_caches::held_by(survey, id)
                && survey.holder(id).role == Role::Library
                && lru_caches::is_stateless(survey, cache)?
            {
                let holder = &mut survey.holders[id as usize];
                (holder.role, holder.is_cache) = (Role::Hidden, true);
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
}
