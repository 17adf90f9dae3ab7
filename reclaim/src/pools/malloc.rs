//! The C allocator, which keeps freed pages.

use pyo3::prelude::*;

use crate::base::{Notes, Provider};
use crate::survey::Hazards;
use crate::traits::Pool;

struct Malloc;
register!(Malloc as Provider::built_in("Python") => Pool);

impl Pool for Malloc {
    fn trim(&self, _: Python<'_>, _: &Hazards, _: &mut Notes) -> PyResult<()> {
        crate::base::malloc::trim();
        Ok(())
    }
}
