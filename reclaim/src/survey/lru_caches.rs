//! The `lru_cache`s that modules put on their own functions. Some only save time. Others are how
//! a library keeps a singleton, and clearing one of those loses whatever was put in it.

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFunction, PyTuple, PyType};
use rustc_hash::{FxHashMap, FxHashSet};

use super::builtins::MEMOISED;
use super::constants::is_constant;
use super::{Holder, Survey};
use crate::base::{Role, imported};
use crate::heap::{Heap, HolderId, Node, class_name, cpython, own_attribute, text, type_attribute};
use crate::notebook::is_installed;

const MOST_WRAPPERS: usize = 8;
/// How the functions that draw random numbers begin, in torch, NumPy and the standard library.
const RANDOM_PREFIXES: [&str; 9] = [
    "rand",
    "default_rng",
    "normal_",
    "uniform",
    "bernoulli",
    "multinomial",
    "poisson",
    "dropout",
    "shuffle",
];

/// A holder for each such cache that leads to memory. It stays unless it proves to be stateless.
pub fn of_modules<'py>(heap: &Heap<'py>, holders: &[Holder<'py>]) -> Vec<Holder<'py>> {
    let mut reach_by_module: FxHashMap<String, Option<FixedBitSet>> = FxHashMap::default();
    let caches = heap.all(MEMOISED).filter(|&node| heap.reaches_buffer(node)).filter_map(|node| {
        let function = heap.object(node);
        let module = attribute_text(function, "__module__")?;
        // A user who memoises a library's function gets the same `__module__`, but the library
        // cannot reach that cache.
        let reach = reach_by_module.entry(module.clone()).or_insert_with(|| {
            let owner = holders
                .iter()
                .find(|holder| holder.role == Role::Library && holder.name == module)?;
            Some(heap.reach(owner.nodes(), |_| true))
        });
        reach.as_ref().filter(|reach| reach.contains(node as usize))?;
        let name = attribute_text(function, "__qualname__").unwrap_or_default();
        let package = module.split('.').next()?;
        let mut cache = Holder::new(Role::Library, format!("{package}'s cache of {name}"));
        cache.add(node, expression(function, &module, &name));
        Some(cache)
    });
    caches.collect()
}

/// The cache that this holder consists of, if it is one.
pub fn held_by(survey: &Survey<'_>, id: HolderId) -> Option<Node> {
    let node = survey.holder(id).nodes().exactly_one().ok()?;
    survey.heap.is(node, MEMOISED).then_some(node)
}

/// Whether an installed library's cache can be cleared without any call returning something else.
pub fn is_stateless(survey: &Survey<'_>, cache: Node) -> PyResult<bool> {
    let function = survey.heap.object(cache);
    let module = attribute_text(function, "__module__").unwrap_or_default();
    // A type alias, or what `inspect` finds in a class, follows from the arguments alone.
    if module == "typing" || module == "inspect" {
        return Ok(true);
    }
    if !is_installed(function.py(), &module) || draws_random_numbers(function)? {
        return Ok(false);
    }
    let Some(results) = results(function)? else { return Ok(false) };
    // Whoever holds a result may yet write to it, and count on the cache to return that object.
    // If all are held, the cache is cleared only when their holders go too.
    let is_used =
        survey.held_by(|it| matches!(it.role, Role::Variable | Role::Caller | Role::Thread { .. }));
    let is_in_use = |result| survey.reach([result]).ones().any(|node| is_used(node as Node));
    let nodes = results.iter().filter_map(|result| survey.heap.node_of(result));
    let mut in_use = nodes.filter(|&node| survey.heap.reaches_buffer(node)).map(is_in_use);
    Ok(results.iter().all(is_constant) && in_use.all_equal())
}

fn draws_random_numbers(cache: &Bound<'_, PyAny>) -> PyResult<bool> {
    let mut names = Vec::new();
    let wrapped = std::iter::successors(Some(cache.clone()), |it| own_attribute(it, "__wrapped__"));
    for function in wrapped.take(MOST_WRAPPERS).filter(|it| it.is_instance_of::<PyFunction>()) {
        names.extend(function.getattr("__code__")?.getattr("co_names")?.extract::<Vec<String>>()?);
    }
    let is_random = |name: &String| {
        name == "normal" || RANDOM_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    };
    Ok(names.iter().any(is_random))
}

/// Only the collector can see them. It reports the wrapper's type, then each key and result of a
/// bounded cache, then the dict of entries. `None` means that this Python does it differently.
fn results<'py>(cache: &Bound<'py, PyAny>) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
    let attributes = cpython::instance_dict(cache);
    let referents: Vec<Bound<'py, PyAny>> =
        cache.py().import("gc")?.call_method1("get_referents", (cache,))?.extract()?;
    let is_entries = |referent: &Bound<'py, PyAny>| {
        referent.is_exact_instance_of::<PyDict>() && !attributes.iter().any(|it| it.is(referent))
    };
    let Some(at) = referents.iter().rposition(is_entries).filter(|&at| at > 0) else {
        return Ok(None);
    };
    let (links, entries) = (&referents[1..at], referents[at].cast::<PyDict>()?);
    if links.is_empty() || entries.is_empty() {
        return Ok(Some(entries.values().iter().collect()));
    }
    let stride = links.len() / entries.len();
    let keys: FxHashSet<_> = entries.iter().map(|(key, _)| key.as_ptr()).collect();
    if stride < 2 || links.len() % entries.len() != 0 {
        return Ok(None);
    }
    let result =
        |link: &[Bound<'py, PyAny>]| keys.contains(&link[0].as_ptr()).then(|| link[1].clone());
    Ok(links.chunks(stride).map(result).collect())
}

/// Python that evaluates to the cache, which a decorator may have put inside another function.
fn expression(cache: &Bound<'_, PyAny>, module: &str, qualified_name: &str) -> Option<String> {
    let mut object = imported(cache.py(), module)?.into_any();
    for name in qualified_name.split('.') {
        object = if object.is_instance_of::<PyType>() {
            type_attribute(&object, "__dict__")?.get_item(name).ok()?
        } else {
            own_attribute(&object, name)?
        };
    }
    if ["staticmethod", "classmethod"].contains(&&*class_name(&object)) {
        object = object.getattr("__func__").ok()?;
    }
    let path = format!("{module}.{qualified_name}");
    if object.is(cache) {
        return Some(path);
    }
    let cells = object.cast::<PyFunction>().ok()?.getattr("__closure__").ok()?;
    let holds_it =
        |cell: Bound<'_, PyAny>| cell.getattr("cell_contents").is_ok_and(|it| it.is(cache));
    let at = cells.cast::<PyTuple>().ok()?.iter().position(holds_it)?;
    Some(format!("{path}.__closure__[{at}].cell_contents"))
}

fn attribute_text(function: &Bound<'_, PyAny>, name: &str) -> Option<String> {
    text(&own_attribute(function, name)?)
}
