//! New storages for tensors to move into: torch's own, on a file, or on host memory for a GPU.

use std::collections::hash_map::Entry;

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use rustc_hash::FxHashMap;
use vramreclaim_platform::host::pages;

use crate::base::Place;
use crate::frameworks::torch::Torch;

pub struct NewStorage<'py> {
    pub storage: Bound<'py, PyAny>,
    pub address: usize,
    /// A tensor on it that can replace the old storage's only tensor as it is.
    pub replacement: Option<Bound<'py, PyAny>>,
}

/// Storages from torch's own allocators.
pub struct Allocator<'a, 'py> {
    torch: &'a Torch<'py>,
    empty_like: Bound<'py, PyAny>,
    in_inference_mode: bool,
    options: FxHashMap<Place, Bound<'py, PyDict>>,
}

impl<'a, 'py> Allocator<'a, 'py> {
    pub fn new(torch: &'a Torch<'py>) -> PyResult<Self> {
        Ok(Self {
            empty_like: torch.module.getattr("empty_like")?,
            in_inference_mode: torch.in_inference_mode()?,
            options: FxHashMap::default(),
            torch,
        })
    }

    /// `only` is the old storage's tensor, if it has just one.
    pub fn allocate(
        &mut self,
        place: Place,
        bytes: usize,
        only: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<NewStorage<'py>> {
        let torch = self.torch;
        let (storage, replacement) = match only {
            Some(only) if !self.in_inference_mode && self.is_whole_and_plain(only, bytes)? => {
                let options = match self.options.entry(place) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        let device = torch.module.call_method1("device", (place,))?;
                        new.insert([("device", device)].into_py_dict(only.py())?)
                    }
                };
                let replacement = self.empty_like.call((only,), Some(options))?;
                (torch.call("untyped_storage", (&replacement,))?, Some(replacement))
            }
            _ => (torch.new_storage(place, bytes)?, None),
        };
        let address = torch.address(&storage)?;
        // Under another pluggable allocator, torch does not notice a failed allocation.
        if address == 0 {
            return Err(PyMemoryError::new_err(format!("{place} is out of memory")));
        }
        if place == Place::Host {
            pages::prefer_huge(address, bytes);
        }
        Ok(NewStorage { storage, address, replacement })
    }

    pub fn allocate_pinned(&self, bytes: usize) -> PyResult<NewStorage<'py>> {
        let storage = self.torch.new_pinned_storage(bytes)?;
        Ok(NewStorage { address: self.torch.address(&storage)?, storage, replacement: None })
    }

    /// Most tensors are their whole storage, and one call then makes both anew.
    fn is_whole_and_plain(&self, tensor: &Bound<'py, PyAny>, bytes: usize) -> PyResult<bool> {
        let is = |property| self.torch.call(property, (tensor,))?.is_truthy();
        Ok(self.torch.element_bytes(tensor)? == bytes as u64
            && is("is_contiguous")?
            && !is("is_inference")?
            && !is("is_conj")?
            && !is("is_neg")?)
    }
}
