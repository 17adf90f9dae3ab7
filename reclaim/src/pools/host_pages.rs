//! The host memory that the pager keeps for its next eviction.

use pyo3::prelude::*;
use vramreclaim_allocator::pager;

use crate::base::{Notes, Place, Provider, to_python};
use crate::survey::Hazards;
use crate::traits::{Pool, Usage};

struct HostPages;
register!(HostPages as Provider::built_in("fit") => Pool);

impl Pool for HostPages {
    fn usage(&self, _: Python<'_>) -> PyResult<Vec<Usage>> {
        let cached_bytes = pager::pooled_bytes() as u64;
        Ok(vec![Usage { place: Place::Host, live_bytes: 0, cached_bytes }])
    }

    fn trim(&self, py: Python<'_>, _: &Hazards, _: &mut Notes) -> PyResult<()> {
        py.detach(pager::trim_pool).map_err(to_python)
    }
}
