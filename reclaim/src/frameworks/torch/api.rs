//! Torch's tensor API with users' subclasses and modes switched off.

use std::cell::RefCell;

use pyo3::call::PyCallArgs;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use rustc_hash::FxHashMap;

use crate::frameworks::loaded;
use crate::heap::raw;
use crate::heap::reflect::{Getter, imported};
use crate::heap::{Heap, Node};

/// A context manager that has been entered, and is left when this is dropped.
pub struct Entered<'py>(Bound<'py, PyAny>);

impl<'py> Entered<'py> {
    pub fn new(manager: Bound<'py, PyAny>) -> PyResult<Self> {
        manager.call_method0("__enter__")?;
        Ok(Self(manager))
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        let none = || self.0.py().None();
        if let Err(error) = self.0.call_method1("__exit__", (none(), none(), none())) {
            error.write_unraisable(self.0.py(), None);
        }
    }
}

/// While it lives, no `__torch_function__` or `__torch_dispatch__` runs on this thread.
pub struct Torch<'py> {
    pub module: Bound<'py, PyModule>,
    /// `torch._C`
    pub native: Bound<'py, PyAny>,
    pub tensor: Bound<'py, PyAny>,
    getters: RefCell<FxHashMap<&'static str, Getter<'py>>>,
    methods: RefCell<FxHashMap<&'static str, Bound<'py, PyAny>>>,
    _quiet: [Entered<'py>; 2],
}

impl<'py> Torch<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        let module = py.import("torch")?;
        let native = module.getattr("_C")?;
        let functions = Entered::new(native.call_method0("DisableTorchFunction")?)?;
        let dispatch = Entered::new(native.call_method0("_DisableTorchDispatch")?)?;
        let tensor = native.getattr("TensorBase")?;
        Ok(Self {
            module,
            native,
            tensor,
            getters: RefCell::default(),
            methods: RefCell::default(),
            _quiet: [dispatch, functions],
        })
    }

    pub fn if_imported(py: Python<'py>) -> PyResult<Option<Self>> {
        imported(py, "torch").map(|_| Self::new(py)).transpose()
    }

    pub fn get(
        &self,
        tensor: &Bound<'py, PyAny>,
        name: &'static str,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Some(getter) = self.getters.borrow().get(name) {
            return getter.get(tensor);
        }
        self.getters.borrow_mut().insert(name, Getter::new(&self.tensor, name)?);
        self.get(tensor, name)
    }

    pub fn set(
        &self,
        tensor: &Bound<'py, PyAny>,
        name: &str,
        value: impl IntoPyObject<'py>,
    ) -> PyResult<()> {
        self.tensor.getattr(name)?.call_method1("__set__", (tensor, value)).map(drop)
    }

    /// `arguments` begin with the tensor.
    pub fn call(
        &self,
        name: &'static str,
        arguments: impl PyCallArgs<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Some(method) = self.methods.borrow().get(name) {
            return method.call1(arguments);
        }
        self.methods.borrow_mut().insert(name, self.tensor.getattr(name)?);
        self.call(name, arguments)
    }

    pub fn flag(&self, tensor: &Bound<'py, PyAny>, name: &'static str) -> PyResult<bool> {
        self.get(tensor, name)?.is_truthy()
    }

    pub fn in_inference_mode(&self) -> PyResult<bool> {
        self.module.call_method0("is_inference_mode_enabled")?.is_truthy()
    }

    /// The bytes of the tensor's own elements, which may be few of its storage's.
    pub fn element_bytes(&self, tensor: &Bound<'py, PyAny>) -> PyResult<u64> {
        self.get(tensor, "nbytes")?.extract()
    }

    /// From torch 2.10, a tensor that C++ also holds has one more Python reference, which keeps
    /// its `__dict__` alive. Before that it hid the `__dict__` from the collector instead.
    pub fn counts_native_owner(&self) -> PyResult<bool> {
        static ANSWER: PyOnceLock<bool> = PyOnceLock::new();
        let answer = ANSWER.get_or_try_init(self.module.py(), || {
            let _ordinary = Entered::new(self.native.call_method1("_InferenceMode", (false,))?)?;
            let probe = self.module.call_method1("empty", (0,))?;
            let alone = raw::reference_count(&probe);
            let _view = probe.call_method1("view", (0,))?;
            Ok::<_, PyErr>(raw::reference_count(&probe) > alone)
        });
        answer.copied()
    }

    /// Whether an autograd node keeps the Python object that was once made for it.
    pub fn keeps_node_objects(&self) -> PyResult<bool> {
        static ANSWER: PyOnceLock<bool> = PyOnceLock::new();
        let answer = ANSWER.get_or_try_init(self.module.py(), || {
            let _ordinary = Entered::new(self.native.call_method1("_InferenceMode", (false,))?)?;
            let probe = self
                .module
                .call_method1("empty", (0,))?
                .call_method0("requires_grad_")?
                .call_method0("neg")?;
            Ok::<_, PyErr>(raw::reference_count(&probe.getattr("grad_fn")?) > 1)
        });
        answer.copied()
    }

    /// How many native references to the tensor the walk did not see.
    pub fn unseen_native_owners(&self, heap: &Heap<'py>, tensor: Node) -> PyResult<usize> {
        Ok(self.use_count(heap.object(tensor))?.saturating_sub(1 + heap.native_references(tensor)))
    }

    /// Whether the tensor has a Python reference that the walk did not see.
    pub fn has_unseen_python_owner(&self, heap: &Heap<'py>, tensor: Node) -> PyResult<bool> {
        Ok(match heap.unseen_references(tensor) + heap.native_references(tensor) as isize {
            ..=0 => false,
            1 => !(self.counts_native_owner()? && self.use_count(heap.object(tensor))? > 1),
            _ => true,
        })
    }

    pub fn use_count(&self, tensor: &Bound<'py, PyAny>) -> PyResult<usize> {
        self.call("_use_count", (tensor,))?.extract()
    }
}

/// `torch.cuda`, if torch has started CUDA in this process.
pub fn started_cuda(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    let cuda = loaded(py, "torch.cuda")?.into_any();
    Ok(cuda.call_method0(intern!(py, "is_initialized"))?.is_truthy()?.then_some(cuda))
}

/// Whether a `CUDAGraph` has ever been made, so that a library may be keeping one. With a class's
/// first instance, pybind11 starts to watch that class through a weak reference with a callback.
pub fn has_ever_captured(py: Python<'_>) -> PyResult<bool> {
    let Some(graphs) = imported(py, "torch.cuda.graphs") else { return Ok(false) };
    let (weakref, mut classes) = (py.import("weakref")?, vec![graphs.getattr("CUDAGraph")?]);
    while let Some(class) = classes.pop() {
        for watcher in weakref.call_method1("getweakrefs", (&class,))?.try_iter()? {
            if !watcher?.getattr("__callback__")?.is_none() {
                return Ok(true);
            }
        }
        let subclasses = py.get_type::<PyType>().call_method1("__subclasses__", (class,))?;
        classes.extend(subclasses.extract::<Vec<_>>()?);
    }
    Ok(false)
}
