//! The native module behind `reclaim`. `docs/architecture.md` is its map.

#[macro_use]
mod base;
#[macro_use]
mod report;

mod actions;
mod frameworks;
mod heap;
mod notebook;
mod offload;
mod pools;
mod survey;
mod traits;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _core {
    #[pymodule_export]
    use crate::actions::history::{
        after_cell, before_cell, history, start_recording, stop_recording, watch,
    };
    #[pymodule_export]
    use crate::actions::use_allocator::{
        allocator_path, allocators, pluggable_allocator, use_allocator,
    };
    #[pymodule_export]
    use crate::actions::{
        close::close_context,
        free::free_all,
        growth::{allow_growth, start_on_demand, stop_on_demand},
        holders::holders,
        moves::{park, restore, spill},
        oom::oom_note,
        release::release,
        retry::retry_on_oom,
        scope::{Scope, cell_scope},
        status::status,
        track::track,
    };
    #[pymodule_export]
    use crate::base::error::ReclaimError;
    #[pymodule_export]
    use crate::report::{Allocator, Allocators};
    #[pymodule_export]
    use crate::report::{Branch, Cell, CellMemory, GrowingCell, History};
    #[pymodule_export]
    use crate::report::{
        Change, FrameworkUse, GpuStatus, GrowthReport, HolderRow, Holders, HostStatus, Item,
        OomNote, OtherProcess, Report, Share, Status, Total,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
