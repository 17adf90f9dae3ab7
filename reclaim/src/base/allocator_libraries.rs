//! The variants under our cache: those in this module, and those in libraries of their own.
#![allow(unsafe_code)]

use std::hash::BuildHasher;

use itertools::Itertools;
use libloading::os::unix::Library;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use vramreclaim_allocator::torch::exports::{self, Hooks};
use vramreclaim_allocator::{Usage, Variant, ledger};
use vramreclaim_platform::cuda::{DeviceId, device};
use vramreclaim_platform::host::libraries::open_loaded;

/// Every pluggable allocator of ours in the process.
pub fn pluggable_allocators() -> Vec<Hooks> {
    Variant::ALL.map(exports::hooks).into_iter().chain(separate_libraries()).collect()
}

/// All that the variants hold for a GPU. A separate library has a ledger of its own.
pub fn total_usage(gpu: DeviceId) -> Usage {
    let mut total = ledger::usage(|_| true).unwrap_or_default().remove(&gpu).unwrap_or_default();
    for library in separate_libraries() {
        total += (library.statistics)(gpu).usage;
    }
    total
}

/// The host memory that the variants hold, for all GPUs.
pub fn pinned_bytes() -> usize {
    device::in_use().map(|gpu| total_usage(gpu).host_bytes).sum()
}

/// Whoever loaded them, and under whatever name.
fn separate_libraries() -> Vec<Hooks> {
    // Asking each library takes milliseconds, so it is done only when the list has changed.
    static KNOWN: Mutex<(u64, Vec<Hooks>)> = Mutex::new((0, Vec::new()));
    let modules = plt_rs::collect_modules();
    let list = FxBuildHasher
        .hash_one(modules.iter().map(|module| (module.addr(), module.name())).collect_vec());
    let mut known = KNOWN.lock();
    if known.0 != list {
        let found = modules.iter().filter_map(|module| bind(open_loaded(module.name())?));
        *known = (list, found.unique_by(|hooks| hooks.trim as usize).collect());
    }
    known.1.clone()
}

fn bind(library: Library) -> Option<Hooks> {
    /// # Safety
    /// `T` must be the export's type.
    unsafe fn export<T: Copy>(library: &Library, name: &str) -> Option<T> {
        // SAFETY: the caller vouches for the type.
        unsafe { library.get::<T>(format!("vramreclaim_{name}")) }.ok().map(|symbol| *symbol)
    }
    // SAFETY: the fields have the exports' types, and the library is never closed.
    let hooks = unsafe {
        Hooks {
            trim: export(&library, "trim")?,
            record_stream: export(&library, "record_stream")?,
            begin_capture: export(&library, "begin_capture")?,
            end_capture: export(&library, "end_capture")?,
            statistics: export(&library, "statistics")?,
            reset_peaks: export(&library, "reset_peaks")?,
            reset_totals: export(&library, "reset_totals")?,
        }
    };
    library.into_raw();
    Some(hooks)
}
