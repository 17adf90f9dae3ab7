//! The one operation on a storage: point all its tensors somewhere else, in one step.
//!
//! Everything that can fail is done first. The step itself makes only native calls, and Python
//! handles Ctrl-C only between bytecodes, so it cannot be split.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::Torch;
use super::api::Entered;
use super::gate::Aliases;
use crate::heap::reflect::own_attribute;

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
    rebind(torch, aliases, |tensor| {
        empty_like(torch, tensor, "cpu")?.call_method1("new_empty", (TOMBSTONE_SHAPE,))
    })?;
    for tensor in &aliases.tensors {
        set_class.call1((tensor, tombstone))?;
        // A pending backward that saved this tensor now raises, and none accumulates into it.
        torch.native.call_method1("_increment_version", ([tensor],))?;
        if torch.flag(tensor, "is_leaf")? {
            torch.set(tensor, "grad", py.None())?;
            torch.set(tensor, "requires_grad", false)?;
        }
    }
    Ok(())
}

fn rebind<'py>(
    torch: &Torch<'py>,
    aliases: &Aliases<'py>,
    replacement: impl Fn(&Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<()> {
    let replacements = aliases.tensors.iter().map(|tensor| {
        // The replacement passes on its inference flag, which comes from the mode it is made in.
        let _mode = Entered::new(
            torch
                .native
                .call_method1("_InferenceMode", (torch.call("is_inference", (tensor,))?,))?,
        )?;
        replacement(tensor)
    });
    let replacements = replacements.collect::<PyResult<Vec<_>>>()?;
    // `.data` changes the C++ tensor in place, so autograd follows, and the version counter stays.
    aliases
        .tensors
        .iter()
        .zip(replacements)
        .try_for_each(|(tensor, replacement)| torch.set(tensor, "data", replacement))
}

fn empty_like<'py>(
    torch: &Torch<'py>,
    tensor: &Bound<'py, PyAny>,
    device: impl IntoPyObject<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let options = PyDict::new(tensor.py());
    options.set_item("dtype", torch.get(tensor, "dtype")?)?;
    options.set_item("device", device)?;
    torch.module.call_method("empty", (0,), Some(&options))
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
