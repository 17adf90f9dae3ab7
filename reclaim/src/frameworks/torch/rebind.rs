//! The one operation on a storage: point all its tensors somewhere else, in one step.
//!
//! Everything that can fail is done first. The step itself makes only native calls, and Python
//! handles Ctrl-C only between bytecodes, so it cannot be split.

use std::collections::hash_map::Entry;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use rustc_hash::FxHashMap;

use super::Torch;
use super::api::Entered;
use super::gate::Aliases;
use super::lodging::Room;
use crate::heap::reflect::own_attribute;
use crate::place::Place;

/// No real tensor has this shape, so native code that gets past the tombstone fails too.
const TOMBSTONE_SHAPE: [usize; 7] = [0; 7];

/// Leaves each tensor empty, and an instance of `tombstone`, whose every use raises.
pub fn entomb<'py>(
    torch: &Torch<'py>,
    aliases: &Aliases<'py>,
    tombstone: &Bound<'py, PyAny>,
) -> PyResult<()> {
    let py = tombstone.py();
    let set_class =
        py.get_type::<PyAny>().getattr("__dict__")?.get_item("__class__")?.getattr("__set__")?;
    // A subclass with `__slots__` refuses a new class; find that out while nothing has changed.
    for tensor in &aliases.tensors {
        let class = tensor.get_type();
        set_class.call1((tensor, tombstone))?;
        set_class.call1((tensor, class))?;
    }
    Mover::new(torch)?
        .rebind(aliases, Place::Host, |_, empty| torch.call("view", (empty, TOMBSTONE_SHAPE)))?;
    for tensor in &aliases.tensors {
        set_class.call1((tensor, tombstone))?;
        // A pending backward that saved this tensor now raises, and none accumulates into it.
        torch.native.call_method1("_increment_version", ([tensor],))?;
        if torch.flag(tensor, "is_leaf")? {
            torch.set(tensor, "grad", py.None())?;
            torch.set(tensor, "requires_grad", false)?;
        }
        // Constructors such as `torch.tensor` skip the class, and only the dispatcher can stop them.
        // Torch refuses the swap while it has a weak reference to the tensor, which stays empty.
        let options = [("dtype", torch.get(tensor, "dtype")?)].into_py_dict(py)?;
        let inert = torch.tensor.call_method(
            "_make_wrapper_subclass",
            (tombstone, TOMBSTONE_SHAPE),
            Some(&options),
        )?;
        let _ = torch.native.call_method1("_swap_tensor_impl", (tensor, inert));
    }
    Ok(())
}

pub struct Mover<'a, 'py> {
    torch: &'a Torch<'py>,
    empty: Bound<'py, PyAny>,
    set_data: Bound<'py, PyAny>,
    in_inference_mode: bool,
    /// The keywords for `empty`, by dtype and place.
    options: FxHashMap<(usize, Place), Bound<'py, PyDict>>,
}

impl<'a, 'py> Mover<'a, 'py> {
    pub fn new(torch: &'a Torch<'py>) -> PyResult<Self> {
        Ok(Self {
            empty: torch.module.getattr("empty")?,
            set_data: torch.tensor.getattr("data")?.getattr("__set__")?,
            in_inference_mode: torch.in_inference_mode()?,
            options: FxHashMap::default(),
            torch,
        })
    }

    /// Gives each tensor the same view of the room's storage.
    pub fn move_to(&mut self, aliases: &mut Aliases<'py>, room: Room<'py>) -> PyResult<()> {
        match &room.twin {
            Some(twin) => drop(self.set_data.call1((&aliases.tensors[0], twin))?),
            None => self.rebuild_views(aliases, &room)?,
        }
        aliases.storage = room.storage;
        Ok(())
    }

    fn rebuild_views(&mut self, aliases: &Aliases<'py>, room: &Room<'py>) -> PyResult<()> {
        let (torch, device) = (self.torch, room.memory.device.map_or(Place::Host, Place::Gpu));
        self.rebind(aliases, device, |tensor, view| {
            let (offset, strides) =
                (torch.call("storage_offset", (tensor,))?, torch.call("stride", (tensor,))?);
            torch.call(
                "set_",
                (&view, &room.storage, offset, torch.get(tensor, "shape")?, strides),
            )?;
            for (flag, set_flag) in [("is_conj", "_set_conj"), ("is_neg", "_set_neg")] {
                if torch.call(flag, (tensor,))?.is_truthy()? {
                    torch.native.call_method1(set_flag, (&view, true))?;
                }
            }
            Ok(view)
        })
    }

    /// `shape` turns an empty tensor of the same dtype, on `device`, into a tensor's replacement.
    fn rebind(
        &mut self,
        aliases: &Aliases<'py>,
        device: Place,
        shape: impl Fn(&Bound<'py, PyAny>, Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        let replacements = aliases.tensors.iter().map(|tensor| {
            // The replacement passes on its inference flag, which comes from the mode it is made in.
            let is_inference = self.torch.call("is_inference", (tensor,))?.is_truthy()?;
            let mode = (is_inference != self.in_inference_mode)
                .then(|| self.torch.native.call_method1("_InferenceMode", (is_inference,)));
            let _mode = mode.map(|mode| Entered::new(mode?)).transpose()?;
            shape(tensor, self.empty_like(tensor, device)?)
        });
        let replacements = replacements.collect::<PyResult<Vec<_>>>()?;
        // `.data` changes the C++ tensor in place, so autograd follows, and the version counter stays.
        aliases.tensors.iter().zip(replacements).try_for_each(|(tensor, replacement)| {
            self.set_data.call1((tensor, replacement)).map(drop)
        })
    }

    fn empty_like(
        &mut self,
        tensor: &Bound<'py, PyAny>,
        device: Place,
    ) -> PyResult<Bound<'py, PyAny>> {
        let dtype = self.torch.get(tensor, "dtype")?;
        let options = match self.options.entry((dtype.as_ptr().addr(), device)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let device = self.torch.module.call_method1("device", (device,))?;
                new.insert([("dtype", dtype), ("device", device)].into_py_dict(tensor.py())?)
            }
        };
        self.empty.call((0,), Some(options))
    }
}

/// Takes released parameters out of an optimizer's state, so that the rest can still be saved.
pub fn forget_state<'py>(
    optimizer: &Bound<'py, PyAny>,
    tombstone: &Bound<'py, PyAny>,
) -> PyResult<()> {
    let Some(state) =
        own_attribute(optimizer, "state").and_then(|state| state.cast_into::<PyDict>().ok())
    else {
        return Ok(());
    };
    state
        .keys()
        .iter()
        .filter(|key| key.get_type().is(tombstone))
        .try_for_each(|key| state.del_item(key))
}
