//! Turns tensors into tombstones: empty tensors whose every use raises.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use super::rebind::Rebinder;
use crate::base::Place;
use crate::frameworks::torch::compat::{Feature, SelfTest, expect};
use crate::frameworks::torch::{Torch, compat};
use crate::heap::own_attribute;

/// No real tensor has this shape, so native code that gets past the tombstone fails too.
const SHAPE: [usize; 7] = [0; 7];

pub struct Tombstones<'a, 'py> {
    torch: &'a Torch<'py>,
    class: Bound<'py, PyAny>,
    set_class: Bound<'py, PyAny>,
    rebinder: Rebinder<'py>,
    /// Each tensor, its empty replacement, and the inert C++ tensor that it ends up with.
    prepared: Vec<(&'a Bound<'py, PyAny>, [Bound<'py, PyAny>; 2])>,
}

impl<'a, 'py> Tombstones<'a, 'py> {
    /// `released` is what their errors name.
    pub fn new(torch: &'a Torch<'py>, released: &str) -> PyResult<Self> {
        let py = torch.module.py();
        let object_attributes = py.get_type::<PyAny>().getattr("__dict__")?;
        Ok(Self {
            class: py.import("reclaim._tombstone")?.call_method1("tombstone_class", (released,))?,
            set_class: object_attributes.get_item("__class__")?.getattr("__set__")?,
            rebinder: Rebinder::new(torch)?,
            prepared: Vec::new(),
            torch,
        })
    }

    /// Fails unless every step works on this torch.
    pub fn self_test(torch: &Torch<'py>) -> PyResult<()> {
        static TEST: SelfTest<()> = SelfTest::new();
        let test = || {
            let _ordinary = torch.inference_mode(false)?;
            let probe = torch.probe("float32")?;
            let (storage, alias) =
                (torch.call("untyped_storage", (&probe,))?, probe.call_method0("detach")?);
            let mut tombstones = Tombstones::new(torch, "a probe")?;
            tombstones.prepare(&probe)?;
            tombstones.commit()?;
            tombstones.finish()?;
            expect(
                torch.storage_use_count(&storage)? == 2
                    && alias.getattr(compat::VERSION)?.is_truthy()?,
                "a tombstone lets go of its storage, and invalidates what saved it",
            )
        };
        TEST.require(torch.module.py(), Feature::Release, test).copied()
    }

    /// A subclass with `__slots__` refuses a new class.
    pub fn accepts(&self, tensor: &Bound<'py, PyAny>) -> bool {
        let class = tensor.get_type();
        self.set_class.call1((tensor, &self.class)).is_ok()
            && self.set_class.call1((tensor, class)).is_ok()
    }

    pub fn prepare(&mut self, tensor: &'a Bound<'py, PyAny>) -> PyResult<()> {
        let torch = self.torch;
        let empty = self
            .rebinder
            .replacement(torch, tensor, Place::Host, |it| torch.call("view", (it, SHAPE)))?;
        let options = [("dtype", torch.get(tensor, "dtype")?)].into_py_dict(tensor.py())?;
        let inert =
            torch.tensor.call_method(compat::MAKE_WRAPPER, (&self.class, SHAPE), Some(&options))?;
        self.prepared.push((tensor, [empty, inert]));
        Ok(())
    }

    /// No bytecode runs until every storage is let go. Setting a class runs the audit hooks.
    pub fn commit(&self) -> PyResult<()> {
        for (tensor, [empty, _]) in &self.prepared {
            self.rebinder.swap(tensor, empty)?;
        }
        for (tensor, _) in &self.prepared {
            self.set_class.call1((tensor, &self.class))?;
        }
        Ok(())
    }

    pub fn finish(&self) -> PyResult<()> {
        let torch = self.torch;
        for &(tensor, [_, ref inert]) in &self.prepared {
            // A pending backward that saved this tensor now raises, and none accumulates into it.
            torch.native.call_method1(compat::INCREMENT_VERSION, ([tensor],))?;
            if torch.flag(tensor, "is_leaf")? {
                torch.set(tensor, "grad", tensor.py().None())?;
                torch.set(tensor, "requires_grad", false)?;
            }
            // Constructors such as `torch.tensor` skip the class, and only the dispatcher can stop
            // them. Torch refuses the swap while it has a weak reference to the tensor.
            torch.native.call_method1(compat::SWAP_TENSOR_IMPL, (tensor, inert)).ok();
        }
        Ok(())
    }

    /// Takes released parameters out of an optimizer's state, so that the rest can still be saved.
    pub fn forget_state(&self, optimizer: &Bound<'py, PyAny>) -> PyResult<()> {
        let state = own_attribute(optimizer, "state").and_then(|it| it.cast_into::<PyDict>().ok());
        let Some(state) = state else { return Ok(()) };
        let mut released = state.keys().iter().filter(|key| key.get_type().is(&self.class));
        released.try_for_each(|key| state.del_item(key))
    }
}
