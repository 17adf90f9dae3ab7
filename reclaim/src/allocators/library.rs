//! The variants' shared libraries, through their C exports in `allocator/src/torch/exports.rs`.
#![allow(unsafe_code)]

use std::hash::BuildHasher;
use std::sync::{Mutex, PoisonError};

use itertools::Itertools;
use libloading::os::unix::Library as Handle;
use rustc_hash::FxBuildHasher;
use vramreclaim_allocator::torch::pluggable::Statistics;

use vramreclaim_platform::host::libraries::open_loaded;

/// The addresses of the functions that torch's setters take.
#[derive(Clone, Copy)]
pub struct Hooks {
    pub trim: usize,
    pub record_stream: usize,
    pub begin_capture: usize,
    pub end_capture: usize,
}

#[derive(Clone, Copy)]
pub struct Library {
    pub statistics: extern "C" fn(i32) -> Statistics,
    pub reset_peaks: extern "C" fn(i32),
    pub reset_totals: extern "C" fn(i32),
    /// Returns 0, or a `cudaError_t`.
    pub trim: extern "C" fn() -> u32,
    pub hooks: Hooks,
}

impl Library {
    /// The variant at `path`, if it is one and is loaded.
    pub fn at(path: &str) -> Option<Self> {
        Self::bind(open_loaded(path)?)
    }

    /// Every variant in the process, whoever loaded it and under whatever name.
    pub fn all_loaded() -> Vec<Self> {
        // Asking each library takes milliseconds, so it is done only when the list has changed.
        static KNOWN: Mutex<(u64, Vec<Library>)> = Mutex::new((0, Vec::new()));
        let modules = plt_rs::collect_modules();
        let list = FxBuildHasher
            .hash_one(modules.iter().map(|module| (module.addr(), module.name())).collect_vec());
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if known.0 != list {
            let found = modules.iter().filter_map(|module| Self::at(module.name()));
            *known = (list, found.unique_by(|library| library.hooks.trim).collect());
        }
        known.1.clone()
    }

    fn bind(handle: Handle) -> Option<Self> {
        /// # Safety
        /// `T` must be the export's type, or an address.
        unsafe fn export<T: Copy>(handle: &Handle, name: &str) -> Option<T> {
            // SAFETY: the caller vouches for the type.
            unsafe { handle.get::<T>(format!("vramreclaim_{name}")) }.ok().map(|symbol| *symbol)
        }
        // SAFETY: the fields have the exports' types, and the library is never closed.
        let library = unsafe {
            Self {
                statistics: export(&handle, "statistics")?,
                reset_peaks: export(&handle, "reset_peaks")?,
                reset_totals: export(&handle, "reset_totals")?,
                trim: export(&handle, "trim")?,
                hooks: Hooks {
                    trim: export(&handle, "trim")?,
                    record_stream: export(&handle, "record_stream")?,
                    begin_capture: export(&handle, "begin_capture")?,
                    end_capture: export(&handle, "end_capture")?,
                },
            }
        };
        handle.into_raw();
        Some(library)
    }
}
