//! The one operation on a tensor: give it another storage, in place.
//!
//! Its replacement is built first, which can fail and can release the GIL. The swap itself is one
//! native call that does neither, so neither Ctrl-C nor another thread can come between two swaps.

use std::collections::hash_map::Entry;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};
use rustc_hash::FxHashMap;

use crate::base::Place;
use crate::frameworks::torch::compat::{Feature, SelfTest, expect};
use crate::frameworks::torch::{Torch, compat};

pub struct Rebinder<'py> {
    empty: Bound<'py, PyAny>,
    set_data: Bound<'py, PyAny>,
    in_inference_mode: bool,
    has_names: Option<Bound<'py, PyAny>>,
    /// The keywords for `empty`, by dtype and device.
    options: FxHashMap<(usize, Place), Bound<'py, PyDict>>,
}

impl<'py> Rebinder<'py> {
    pub fn new(torch: &Torch<'py>) -> PyResult<Self> {
        Ok(Self {
            empty: torch.module.getattr("empty")?,
            set_data: torch.tensor.getattr("data")?.getattr("__set__")?,
            in_inference_mode: torch.in_inference_mode()?,
            has_names: torch.tensor.getattr_opt("has_names")?,
            options: FxHashMap::default(),
        })
    }

    /// Fails unless this torch keeps all that a move must.
    pub fn self_test(torch: &Torch<'py>) -> PyResult<()> {
        static TEST: SelfTest<()> = SelfTest::new();
        let test = || {
            let _ordinary = torch.inference_mode(false)?;
            let (mut this, storage) = (Self::new(torch)?, torch.new_storage(Place::Host, 64)?);
            let probe = torch.probe("complex64")?.call_method0("conj")?;
            let (old, version) =
                (torch.call("untyped_storage", (&probe,))?, probe.getattr(compat::VERSION)?);
            let users = torch.storage_use_count(&old)?;
            let replacement = this.same_view(torch, &probe, &storage, Place::Host)?;
            this.swap(&probe, &replacement)?;
            expect(
                torch.call("untyped_storage", (&probe,))?.is(&storage)
                    && torch.storage_use_count(&old)? == users - 1
                    && torch.call("is_conj", (&probe,))?.is_truthy()?
                    && probe.getattr(compat::VERSION)?.eq(version)?,
                "assigning to .data changes a tensor's storage and nothing else",
            )
        };
        TEST.require(torch.module.py(), Feature::Move, test).copied()
    }

    /// `.data` changes the C++ tensor in place, so autograd follows, and the version counter stays.
    pub fn swap(
        &self,
        tensor: &Bound<'py, PyAny>,
        replacement: &Bound<'py, PyAny>,
    ) -> PyResult<()> {
        self.set_data.call1((tensor, replacement)).map(drop)
    }

    /// A tensor that is to `storage` what `tensor` is to its own.
    pub fn same_view(
        &mut self,
        torch: &Torch<'py>,
        tensor: &Bound<'py, PyAny>,
        storage: &Bound<'py, PyAny>,
        device: Place,
    ) -> PyResult<Bound<'py, PyAny>> {
        let is_named =
            self.has_names.as_ref().map(|it| it.call1((tensor,))?.is_truthy()).transpose()?;
        self.replacement(torch, tensor, device, |view| {
            let [offset, shape, strides] = geometry(torch, tensor)?;
            torch.call("set_", (&view, storage, offset, shape, strides))?;
            for (flag, set_flag) in [("is_conj", compat::SET_CONJ), ("is_neg", compat::SET_NEG)] {
                if torch.call(flag, (tensor,))?.is_truthy()? {
                    torch.native.call_method1(set_flag, (&view, true))?;
                }
            }
            if is_named == Some(true) {
                torch.call(
                    "rename_",
                    (&view, torch.get(tensor, "names")?.cast_into::<PyTuple>()?),
                )?;
            }
            Ok(view)
        })
    }

    /// `shape` turns an empty tensor of the same dtype, on `device`, into the replacement.
    pub fn replacement(
        &mut self,
        torch: &Torch<'py>,
        tensor: &Bound<'py, PyAny>,
        device: Place,
        shape: impl FnOnce(Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // The replacement passes on its inference flag, which comes from the mode it is made in.
        let is_inference = torch.call("is_inference", (tensor,))?.is_truthy()?;
        let differs = is_inference != self.in_inference_mode;
        let _mode = differs.then(|| torch.inference_mode(is_inference)).transpose()?;
        let dtype = torch.get(tensor, "dtype")?;
        let options = match self.options.entry((dtype.as_ptr().addr(), device)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let device = torch.module.call_method1("device", (device,))?;
                new.insert([("dtype", dtype), ("device", device)].into_py_dict(tensor.py())?)
            }
        };
        shape(self.empty.call((0,), Some(options))?)
    }
}

/// A tensor's offset, shape and strides. Reading them does not release the GIL.
pub fn geometry<'py>(
    torch: &Torch<'py>,
    tensor: &Bound<'py, PyAny>,
) -> PyResult<[Bound<'py, PyAny>; 3]> {
    Ok([
        torch.call("storage_offset", (tensor,))?,
        torch.get(tensor, "shape")?,
        torch.call("stride", (tensor,))?,
    ])
}
