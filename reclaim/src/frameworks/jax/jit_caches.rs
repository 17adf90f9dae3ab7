//! `jax.jit`'s caches. A trace fixes the globals that its function read, so tracing again can
//! change a result. Only traces that no call can ever use again are dropped.
//!
//! JAX itself drops those of a dead function. But it keeps a static argument alive, with its
//! arrays, and a call can match such a trace only by passing that very object.

use itertools::Itertools;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple, PyType};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::base::{MIB, Place, Provider, Role, in_package, loaded};
use crate::heap::{
    Heap, HolderId, Kind, Marker, Node, ancestry, own_attribute, type_attribute, type_text,
};
use crate::notebook::Slot;
use crate::survey::{BoxedInspector, HeapHooks, Holder, HolderHooks, Survey};

const NAME: &str = "jax.jit's caches";
const JITTED: Kind = Kind { module: "jax", name: "jitted function" };

struct JaxCaches;
register!(JaxCaches as Provider::framework("JAX", "jax._src.pjit") => HeapHooks, HolderHooks);

impl HeapHooks for JaxCaches {
    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<BoxedInspector<'py>> {
        let class = loaded(py, "jax._src.lib")?.getattr("_jax")?.getattr("PjitFunction")?;
        Ok(Box::new(Marker(vec![(class.cast_into()?, JITTED)])))
    }
}

impl HolderHooks for JaxCaches {
    fn adopt_caches(&self, survey: &mut Survey<'_>) -> PyResult<()> {
        let eviction = Eviction::plan(survey)?;
        for holder in survey.holders.iter_mut().filter(|holder| is_jaxs(holder)) {
            (holder.name, holder.is_cache) = (NAME.into(), true);
            if let Some(eviction) = eviction.clone() {
                holder.role = Role::Hidden;
                holder.slots.push(Slot::Call(Box::new(move || eviction.run())));
            }
        }
        Ok(())
    }

    /// Dropping another holder may leave an argument dead, and an eviction may free only a part.
    fn may_hide_holders(&self, survey: &Survey<'_>, _: &dyn Fn(Node) -> bool) -> PyResult<bool> {
        let is_cached = survey.held_by(|holder| holder.name == NAME);
        Ok(survey.heap.amounts(is_cached).total() >= MIB)
    }

    fn advise(&self, survey: &Survey<'_>, id: HolderId, _: Place) -> PyResult<Option<String>> {
        let advice = "a live function was traced with it; its clear_cache(), or \
                      jax.clear_caches(), drops it, and the next call traces again";
        Ok((survey.holder(id).name == NAME).then(|| advice.into()))
    }
}

/// One of JAX's modules, and not an `lru_cache` in it, which has a holder of its own.
fn is_jaxs(holder: &Holder<'_>) -> bool {
    holder.role == Role::Library && in_package(&holder.name, "jax")
}

#[derive(Clone)]
struct Eviction<'py> {
    /// The Python functions whose every trace has a dead argument.
    functions: Vec<Bound<'py, PyAny>>,
    /// What `jax.jit` made of them. Each has a native cache of its own.
    jitted: Vec<Bound<'py, PyAny>>,
    /// It matches shardings to arguments. It keeps those too, and refills without tracing.
    shardings: Bound<'py, PyAny>,
}

impl<'py> Eviction<'py> {
    /// `None` if no dead argument would be let go.
    fn plan(survey: &Survey<'py>) -> PyResult<Option<Self>> {
        let (py, is_dead) = (survey.heap.py(), survey.held_only_by(is_jaxs));
        if survey.heap.amounts(&is_dead).total() < MIB || survey.has_busy_thread() {
            return Ok(None);
        }
        let dead_in = |key| dead_in(&survey.heap, &is_dead, key);
        let traces = loaded(py, "jax._src.interpreters.partial_eval")?.getattr("trace_to_jaxpr")?;
        let shardings = loaded(py, "jax._src.pjit")?.getattr("_process_in_axis_resources")?;

        // For each function, the dead arguments of each of its traces.
        let mut by_function = FxHashMap::<_, (_, Vec<Vec<Node>>)>::default();
        for key in traces.call_method0("cache_keys")?.try_iter()? {
            let key = key?;
            let (function, dead) = (key.get_item(0)?.call0()?, dead_in(key.get_item(2)?)?);
            by_function.entry(function.as_ptr()).or_insert((function, Vec::new())).1.push(dead);
        }
        // A full cache may have lost a trace that the native cache still serves.
        let info = traces.call_method0("cache_info")?;
        let capacity: Option<i64> = info.getattr("maxsize")?.extract()?;
        let count: i64 = info.getattr("currsize")?.extract()?;
        let is_complete = capacity.is_none_or(|capacity| capacity < 0 || count < capacity);
        let (spent, live): (Vec<_>, Vec<_>) = (by_function.into_values())
            .partition(|(_, traces)| is_complete && traces.iter().all(|dead| !dead.is_empty()));

        let staying: FxHashSet<Node> = live.into_iter().flat_map(|it| it.1).flatten().collect();
        let mut going = dead_in(shardings.call_method0("cache_keys")?)?;
        going.extend(spent.iter().flat_map(|it| &it.1).flatten());
        if going.iter().all(|node| staying.contains(node)) {
            return Ok(None);
        }
        let functions = spent.into_iter().map(|(function, _)| function).collect_vec();
        let wraps_one = |jitted: &Bound<'py, PyAny>| {
            own_attribute(jitted, "_fun").is_some_and(|it| functions.iter().any(|f| f.is(&it)))
        };
        let jitted = survey.heap.all(JITTED).map(|node| survey.heap.object(node).clone());
        Ok(Some(Self { jitted: jitted.filter(wraps_one).collect(), functions, shardings }))
    }

    /// Not `jitted.clear_cache()`, which also empties a cache that all functions share.
    fn run(&self) -> PyResult<()> {
        let py = self.shardings.py();
        let caches = loaded(py, "jax._src.util")?.getattr("_caches")?;
        for cache in py.get_type::<PyList>().call1((caches,))?.try_iter()? {
            if let Some(evict) = cache?.getattr_opt("evict_weakref")? {
                self.functions
                    .iter()
                    .try_for_each(|function| evict.call1((function,)).map(drop))?;
            }
        }
        self.jitted.iter().try_for_each(|jitted| jitted.call_method0("_clear_cache").map(drop))?;
        self.shardings.call_method0("cache_clear").map(drop)
    }
}

/// The objects in a cache's key that hold memory, that only JAX holds, and that nothing can equal.
fn dead_in<'py>(
    heap: &Heap<'py>,
    is_dead: &dyn Fn(Node) -> bool,
    key: Bound<'py, PyAny>,
) -> PyResult<Vec<Node>> {
    let referents = key.py().import("gc")?.getattr("get_referents")?;
    let (mut pending, mut seen, mut dead) = (vec![key.clone()], FxHashSet::default(), Vec::new());
    while let Some(object) = pending.pop() {
        let node = heap.node_of(&object);
        if node.is_some_and(|node| !heap.reaches_buffer(node) || heap.is_boundary(node))
            || object.is_instance_of::<PyType>()
            || !seen.insert(object.as_ptr())
        {
            continue;
        }
        if is_structure(&object) {
            pending.extend(referents.call1((object,))?.extract::<Vec<_>>()?);
        } else if compares_by_identity(&object) {
            dead.extend(node.filter(|&node| is_dead(node)));
        }
    }
    Ok(dead)
}

/// A container, or one of the classes in which JAX wraps arguments.
fn is_structure(object: &Bound<'_, PyAny>) -> bool {
    let module = type_text(object.get_type().as_any(), "__module__");
    object.is_exact_instance_of::<PyTuple>()
        || object.is_exact_instance_of::<PyList>()
        || object.is_exact_instance_of::<PyDict>()
        || in_package(&module, "jax")
        || in_package(&module, "jaxlib")
}

fn compares_by_identity(object: &Bound<'_, PyAny>) -> bool {
    let defines_equality = |class: &Bound<'_, PyAny>| {
        type_attribute(class, "__dict__").is_none_or(|it| it.contains("__eq__").unwrap_or(true))
    };
    // The last is `object` itself.
    !ancestry(object).iter().rev().skip(1).any(defines_equality)
}
