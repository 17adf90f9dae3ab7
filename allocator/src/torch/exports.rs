//! The C exports. `dlopen` checks no signatures: these must match torch's
//! `torch/csrc/cuda/CUDAPluggableAllocator.h`.
#![allow(unsafe_code)]

use std::ffi::c_void;

use bytesize::ByteSize;

use super::exception::{self, Exception};
use super::operators;
use super::pluggable::{Plugin, Statistics};
use crate::cache::{Stats, Stream};
use crate::{Error, Result, Variant, contain_panics};

const VARIANT: Variant = if cfg!(feature = "managed") {
    Variant::Managed
} else if cfg!(feature = "cpu") {
    Variant::Cpu
} else if cfg!(feature = "spill") {
    Variant::Spill
} else {
    Variant::Async
};

static PLUGIN: Plugin = Plugin::new(VARIANT);

/// Runs `work`, and returns 0 or a `cudaError_t`.
fn status(work: impl FnOnce() -> Result<()>) -> u32 {
    contain_panics(work).map_or_else(|error| error.cuda_code(), |()| 0)
}

/// Returns null for size 0. On failure it throws if torch is the caller, and else returns null.
#[unsafe(no_mangle)]
extern "C-unwind" fn custom_malloc(size: isize, device: i32, stream: Stream) -> usize {
    match allocate(size, device, stream) {
        Ok(address) => address,
        // SAFETY: torch is the caller, and this frame holds only plain data.
        Err(Some(exception)) => unsafe { exception.throw() },
        Err(None) => 0,
    }
}

/// Never inlined, so that its cleanup code stays out of the frame that throws.
#[inline(never)]
fn allocate(
    size: isize,
    device: i32,
    stream: Stream,
) -> std::result::Result<usize, Option<Exception>> {
    let allocated = contain_panics(|| match usize::try_from(size) {
        Ok(0) => Ok(0),
        Ok(bytes) => PLUGIN.allocate(bytes, device, stream),
        Err(_) => Err(Error::NegativeSize),
    });
    allocated.map_err(|error| exception_for(&error, size, device))
}

/// Torch would take null for a tensor's address, and no other caller expects an exception.
#[cold]
fn exception_for(error: &Error, size: isize, device: i32) -> Option<Exception> {
    if !operators::torch_is_the_caller() {
        return None;
    }
    let (size, name) = (ByteSize(size.unsigned_abs() as u64), VARIANT.name());
    let text = format!("The {name} allocator could not allocate {size} for GPU {device}: {error}.");
    // accelerate and Lightning know an OOM by these first words.
    let (class, text) = match error.is_exhaustion() {
        true => (exception::OUT_OF_MEMORY, format!("CUDA out of memory. {text}")),
        false => (exception::ERROR, text),
    };
    Exception::new(class, &text).or_else(|| Exception::new(exception::ERROR, &text))
}

#[unsafe(no_mangle)]
extern "C" fn custom_free(address: usize, _size: usize, device: i32, stream: Stream) {
    status(|| PLUGIN.free(address, device, stream));
}

#[unsafe(no_mangle)]
extern "C" fn vramreclaim_record_stream(address: usize, stream: Stream) {
    status(|| PLUGIN.record_stream(address, stream));
}

/// Torch's `pair<u64, u64>` arrives as two integers.
#[unsafe(no_mangle)]
extern "C" fn vramreclaim_begin_capture(
    device: i32,
    first: u64,
    second: u64,
    _filter: *const c_void,
) {
    status(|| PLUGIN.begin_capture(device, (first, second)));
}

#[unsafe(no_mangle)]
extern "C" fn vramreclaim_end_capture(device: i32, first: u64, second: u64) {
    status(|| PLUGIN.end_capture(device, (first, second)));
}

#[unsafe(no_mangle)]
extern "C" fn vramreclaim_trim() -> u32 {
    status(|| PLUGIN.trim())
}

#[unsafe(no_mangle)]
extern "C" fn vramreclaim_statistics(device: i32) -> Statistics {
    contain_panics(|| PLUGIN.statistics(device)).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn vramreclaim_reset_peaks(device: i32) {
    status(|| PLUGIN.update_stats(device, Stats::reset_peaks));
}

#[unsafe(no_mangle)]
extern "C" fn vramreclaim_reset_totals(device: i32) {
    status(|| PLUGIN.update_stats(device, Stats::reset_totals));
}

/// Host memory that `device` can use like its own, or null.
#[cfg(feature = "spill")]
#[unsafe(no_mangle)]
extern "C" fn vramreclaim_host_malloc(size: usize, device: i32) -> usize {
    contain_panics(|| crate::ledger::allocate_on_host(device, size)).unwrap_or(0)
}

/// Waits for the device, and frees what `vramreclaim_host_malloc` returned.
#[cfg(feature = "spill")]
#[unsafe(no_mangle)]
extern "C" fn vramreclaim_host_free(address: usize) -> u32 {
    status(|| crate::ledger::free(address).map(drop))
}
