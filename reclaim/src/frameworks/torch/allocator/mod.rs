//! Readies torch's own cache to draw from a variant.

pub mod pluggable;
mod redirect;

use parking_lot::Mutex;
use pyo3::prelude::*;
use vramreclaim_allocator::ledger;
use vramreclaim_allocator::selection::{self, Choice};

use super::segments::segments as cached_segments;
use crate::base::error::{ReclaimError, to_python};
use crate::base::notes::Notes;
use crate::heap::reflect::imported;

/// The settings to go back to, if we turned `expandable_segments` off.
static EXPANDABLE_SETTINGS: Mutex<Option<String>> = Mutex::new(None);

/// A torch that was built for CUDA.
pub fn import(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    let torch = py.import("torch")?;
    if torch.getattr("version")?.getattr("cuda")?.is_none() {
        return Err(ReclaimError::new_err("this torch has no CUDA support: install a CUDA build"));
    }
    Ok(torch)
}

/// `None` if torch is not imported, or has no CUDA support.
fn backend(py: Python<'_>) -> PyResult<Option<String>> {
    let Some(native) = imported(py, "torch._C") else { return Ok(None) };
    native.getattr_opt("_cuda_getAllocatorBackend")?.map(|get| get.call0()?.extract()).transpose()
}

pub fn has_own_cache(py: Python<'_>) -> PyResult<bool> {
    Ok(backend(py)?.as_deref() == Some("native"))
}

/// Torch then reports the driver's default pool as its own.
pub fn uses_default_pool(py: Python<'_>) -> PyResult<bool> {
    Ok(backend(py)?.as_deref() == Some("cudaMallocAsync"))
}

pub fn is_pluggable(py: Python<'_>) -> PyResult<bool> {
    Ok(backend(py)?.as_deref() == Some("pluggable"))
}

/// Whether `use_allocator("spill")` is a way out that has not been taken yet.
pub fn could_spill(py: Python<'_>) -> PyResult<bool> {
    let is_spilling = selection::current()
        .is_some_and(|choice| choice.variant == vramreclaim_allocator::Variant::Spill);
    Ok(!is_spilling && has_own_cache(py)?)
}

pub fn prepare(py: Python<'_>, choice: Option<Choice>, notes: &mut Notes) -> PyResult<()> {
    let cuda = import(py)?.getattr("cuda")?;
    if choice.is_some() {
        install(py)?;
    }
    // Otherwise the next tensors would come from cached segments of the allocator before.
    cuda.call_method0("empty_cache")?;
    set_expandable_segments(&cuda.getattr("memory")?, choice.is_none(), notes)?;

    let held = cached_segments(py)?.unwrap_or_default().into_iter();
    let ranges = held.map(|it| (it.device, it.address..it.address + it.total_size as usize));
    ledger::set_foreign(ranges).map_err(to_python)
}

fn install(py: Python<'_>) -> PyResult<()> {
    let problem = match backend(py)?.as_deref() {
        Some("native") if redirect::install() => return Ok(()),
        Some("native") | None => format!(
            "this torch's {} is not as expected, so its cudaMalloc cannot be redirected. \
             Restart, and pass pluggable_allocator(name) to change_current_allocator before CUDA starts",
            redirect::LIBRARY
        ),
        Some("pluggable") => {
            "torch uses a pluggable allocator, which stays until the kernel restarts".into()
        }
        Some(backend) => format!(
            "torch's {backend} backend cannot be redirected: remove backend:{backend} from \
             PYTORCH_CUDA_ALLOC_CONF and restart"
        ),
    };
    Err(ReclaimError::new_err(problem))
}

/// Expandable segments never call `cudaMalloc`, so they are off while a variant is in use.
fn set_expandable_segments(
    memory: &Bound<'_, PyAny>,
    are_allowed: bool,
    notes: &mut Notes,
) -> PyResult<()> {
    let apply = |settings: &str| {
        let native = memory.py().import("torch._C")?;
        let since_2_9 = native.getattr("_accelerator_setAllocatorSettings");
        since_2_9.or_else(|_| memory.getattr("_set_allocator_settings"))?.call1((settings,))
    };
    if are_allowed {
        let settings = EXPANDABLE_SETTINGS.lock().take();
        if let Some(settings) = settings {
            apply(&settings)?;
            notes.add("expandable_segments is on again");
        }
        return Ok(());
    }
    let settings = memory.call_method0("_snapshot")?.get_item("allocator_settings")?;
    if settings.get_item("expandable_segments")?.is_truthy()? {
        // Torch resets the settings that a string leaves out.
        let others: String = settings.get_item("PYTORCH_CUDA_ALLOC_CONF")?.extract()?;
        let with = |value| {
            format!("{others},expandable_segments:{value}").trim_start_matches(',').to_owned()
        };
        apply(&with("False"))?;
        *EXPANDABLE_SETTINGS.lock() = Some(with("True"));
        notes.add("expandable_segments was turned off, as it would bypass this allocator");
    }
    Ok(())
}
