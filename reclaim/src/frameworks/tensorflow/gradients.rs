//! The gradients that `tf.custom_gradient` registers for good each time it is traced. Keras's
//! optimizers use it, and in many releases the entry then keeps a deleted model's weights.
//!
//! Each entry is treated as part of the graphs that could look it up, so it goes only with them.

use std::collections::BTreeMap;
use std::iter::successors;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFunction, PyList, PyType};
use rustc_hash::FxHashMap;

use super::OPS;
use crate::base::{Provider, Role, loaded};
use crate::heap::{Findings, Heap, Inspector, Kind, Link, Pattern, cpython, text};
use crate::notebook::Slot;
use crate::survey::{BoxedInspector, HeapHooks, Holder, HolderHooks};

const PROVIDER: Provider =
    Provider::framework("TensorFlow", "tensorflow.python.ops.custom_gradient");
const GRAPH: Kind = Kind { module: "tensorflow", name: "function graph" };
static GRADIENT: Link = Link::native("custom gradient").ending_path();

struct Gradients;
register!(Gradients as PROVIDER => HeapHooks, HolderHooks);

impl HeapHooks for Gradients {
    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<BoxedInspector<'py>> {
        let mut gradients: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for entry in entries(py)? {
            for graph in &entry.graphs {
                gradients.entry(graph.as_ptr().addr()).or_default().push(entry.function.clone());
            }
        }
        Ok(Box::new(Graphs { class: graph_class(py)?, gradients }))
    }
}

impl HolderHooks for Gradients {
    fn caches<'py>(&self, heap: &Heap<'py>) -> PyResult<Vec<Holder<'py>>> {
        let registry = registry(heap.py())?;
        let holder = |Entry { name, record, .. }| {
            let mut holder = Holder::new(Role::Hidden, "TensorFlow's gradient registry");
            holder.add(heap.node_of(&record).filter(|&node| heap.reaches_buffer(node))?, None);
            holder.is_cache = true;
            let registry = registry.clone();
            holder.slots.push(Slot::Call(Box::new(move || registry.del_item(&name))));
            Some(holder)
        };
        Ok(entries(heap.py())?.into_iter().filter_map(holder).collect())
    }
}

struct Entry<'py> {
    name: String,
    record: Bound<'py, PyAny>,
    function: Bound<'py, PyAny>,
    /// The graph that it was traced in, and those around that one.
    graphs: Vec<Bound<'py, PyAny>>,
}

fn registry(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    Ok(loaded(py, OPS)?.getattr("_gradient_registry")?.getattr("_registry")?.cast_into()?)
}

fn graph_class(py: Python<'_>) -> PyResult<Bound<'_, PyType>> {
    Ok(loaded(py, "tensorflow.python.framework.func_graph")?.getattr("FuncGraph")?.cast_into()?)
}

/// An entry whose graph cannot be found is left out, and so stays registered.
fn entries(py: Python<'_>) -> PyResult<Vec<Entry<'_>>> {
    let (nest, graph_class) = (loaded(py, "tensorflow.python.util.nest")?, graph_class(py)?);
    let symbolic = loaded(py, OPS)?.getattr("SymbolicTensor")?.cast_into()?;
    let entry = |(name, record): (Bound<'_, PyAny>, _)| {
        let name = text(&name).filter(|name| name.starts_with("CustomGradient-"))?;
        let function = PyAnyMethods::get_item(&record, "type").ok()?;
        let wrapper = captured(&function).remove("tape_grad_fn")?;
        // Older releases keep the forward result. The user's own gradient may keep any tensor.
        let mut kept = captured(&wrapper);
        let by_user =
            kept.remove("grad_fn").map(|gradient| captured(&gradient)).unwrap_or_default();
        let result = kept.remove("result").and_then(|it| nest.call_method1("flatten", (it,)).ok());
        let outputs = result.and_then(|list| list.cast_into::<PyList>().ok()).into_iter().flatten();
        let tensor =
            outputs.chain(by_user.into_values()).find(|it| cpython::is_a(it, &symbolic))?;
        let own = tensor.getattr("graph").ok();
        let graphs: Vec<_> = successors(own, |graph| graph.getattr("outer_graph").ok())
            .take_while(|graph| cpython::is_a(graph, &graph_class))
            .collect();
        (!graphs.is_empty()).then_some(Entry { name, record, function, graphs })
    };
    Ok(registry(py)?.copy()?.into_iter().filter_map(entry).collect())
}

/// The variables that a function closes over.
fn captured<'py>(function: &Bound<'py, PyAny>) -> BTreeMap<String, Bound<'py, PyAny>> {
    let read = || {
        let function = function.cast::<PyFunction>()?;
        let names: Vec<String> = function.getattr("__code__")?.getattr("co_freevars")?.extract()?;
        let cells = names.into_iter().zip(function.getattr("__closure__")?.try_iter()?.flatten());
        let value = |(name, cell): (_, Bound<'py, PyAny>)| {
            Some((name, cell.getattr("cell_contents").ok()?))
        };
        PyResult::Ok(cells.filter_map(value).collect())
    };
    read().unwrap_or_default()
}

struct Graphs<'py> {
    class: Bound<'py, PyType>,
    /// By the address of each graph that may need them.
    gradients: FxHashMap<usize, Vec<Bound<'py, PyAny>>>,
}

impl<'py> Inspector<'py> for Graphs<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        vec![(Pattern::Subclass(self.class.clone()), GRAPH)]
    }

    fn inspect(&self, graph: &Bound<'py, PyAny>, found: &mut Findings<'py>) -> PyResult<()> {
        let needed = self.gradients.get(&graph.as_ptr().addr()).into_iter().flatten();
        needed.for_each(|function| found.link(function.clone(), &GRADIENT));
        Ok(())
    }
}
