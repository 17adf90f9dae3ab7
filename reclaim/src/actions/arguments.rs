//! A variant's name and a limit, as people type them.

use bytesize::ByteSize;
use itertools::Itertools;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use vramreclaim_allocator::Variant;
use vramreclaim_platform::cuda::vmm::PAGE_BYTES;

pub const DEFAULT: &str = "default";

/// `None` is the default allocator.
#[derive(Clone, Copy)]
pub struct Name(pub Option<Variant>);

impl Name {
    pub fn require_variant(self) -> PyResult<Variant> {
        self.0.ok_or_else(|| {
            PyValueError::new_err(
                "the default allocator is torch's own, and has no library of ours",
            )
        })
    }
}

impl FromPyObject<'_, '_> for Name {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let typed: String = object.extract()?;
        let name = typed.trim_matches([' ', '"', '\'']).to_lowercase();
        match Variant::ALL.into_iter().find(|variant| variant.name() == name) {
            None if name != DEFAULT => {
                let names = Variant::ALL.map(Variant::name).iter().join(", ");
                Err(PyValueError::new_err(format!(
                    "there is no allocator {typed:?}: choose {names} or {DEFAULT}"
                )))
            }
            variant => Ok(Self(variant)),
        }
    }
}

pub struct VramLimit(pub usize);

impl FromPyObject<'_, '_> for VramLimit {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let typed = object.str()?.to_string();
        match typed.trim_matches([' ', '"', '\'']).parse().map(|ByteSize(bytes)| bytes as usize) {
            // Less than a page is surely a missing unit, or a fraction.
            Ok(bytes) if bytes == 0 && typed.trim() == "0" || bytes >= PAGE_BYTES => {
                Ok(Self(bytes))
            }
            _ => Err(PyValueError::new_err(format!(
                "{typed} is no limit for VRAM: give 0, or a size of at least 2 MiB such as \"12GiB\""
            ))),
        }
    }
}
