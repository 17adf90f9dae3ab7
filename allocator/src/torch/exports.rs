//! The C interface. `dlopen` checks no signatures: these must match torch's
//! `torch/csrc/cuda/CUDAPluggableAllocator.h`.
//!
//! A variant's cargo feature exports its functions under fixed names, as a library of its own. The
//! feature `embedded` exports every variant's, for a module that shares its ledger with them.

use bytesize::ByteSize;
use vramreclaim_platform::cuda::DeviceId;
use vramreclaim_platform::cuda::stream::StreamHandle;

use super::exception::{self, Class, Exception};
use super::operators;
use super::pluggable::{Pluggable, Statistics};
use crate::cache::Stats;
use crate::{Error, Result, Variant, contain_panics};

/// One variant's functions, other than its malloc and free, which torch finds by name.
#[derive(Clone, Copy)]
pub struct Hooks {
    /// Returns 0, or a `cudaError_t`.
    pub trim: extern "C" fn() -> u32,
    pub record_stream: extern "C" fn(usize, StreamHandle),
    /// Torch's `pair<u64, u64>` arrives as two integers. The filter after them is not read.
    pub begin_capture: extern "C" fn(DeviceId, u64, u64),
    pub end_capture: extern "C" fn(DeviceId, u64, u64),
    pub statistics: extern "C" fn(DeviceId) -> Statistics,
    pub reset_peaks: extern "C" fn(DeviceId),
    pub reset_totals: extern "C" fn(DeviceId),
}

/// Defines a variant's `Hooks`, each exported as `vramreclaim_NAME` under its feature.
macro_rules! hooks {
    ($feature:literal, $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {{
        $(
            #[cfg_attr(feature = $feature, unsafe(export_name = concat!("vramreclaim_", stringify!($name))))]
            extern "C" fn $name($($argument: $type),*) $(-> $result)? $body
        )*
        Hooks { $($name),* }
    }};
}

/// Defines a malloc and a free under these names.
macro_rules! malloc_and_free {
    ($allocator:ident, $malloc:expr, $free:expr) => {
        const _: () = {
            /// Returns null for size 0. On failure it throws if torch is the caller, and else returns null.
            #[unsafe(export_name = $malloc)]
            extern "C-unwind" fn malloc(
                size: isize,
                device: DeviceId,
                stream: StreamHandle,
            ) -> usize {
                match allocate(&$allocator, size, device, stream) {
                    Ok(address) => address,
                    // SAFETY: torch is the caller, and this frame holds only plain data.
                    Err(Some(exception)) => unsafe { exception.throw() },
                    Err(None) => 0,
                }
            }

            #[unsafe(export_name = $free)]
            extern "C" fn free(
                address: usize,
                _size: usize,
                device: DeviceId,
                stream: StreamHandle,
            ) {
                status(|| $allocator.free(address, device, stream));
            }
        };
    };
}

macro_rules! export_variants {
    ($($variant:ident $name:literal),*) => {
        const _: () = assert!(
            0 $(+ cfg!(feature = $name) as usize)* <= 1,
            "a library holds one variant: choose one, as in `--no-default-features --features managed`"
        );

        /// The variant's functions in this library.
        pub fn hooks(variant: Variant) -> Hooks {
            match variant {$(Variant::$variant => {
                static ALLOCATOR: Pluggable = Pluggable::new(Variant::$variant);
                #[cfg(feature = $name)]
                malloc_and_free!(ALLOCATOR, "custom_malloc", "custom_free");
                #[cfg(feature = "embedded")]
                malloc_and_free!(ALLOCATOR, concat!("vramreclaim_malloc_", $name), concat!("vramreclaim_free_", $name));
                hooks! { $name,
                    fn trim() -> u32 {
                        status(|| ALLOCATOR.trim())
                    }
                    fn record_stream(address: usize, stream: StreamHandle) {
                        status(|| ALLOCATOR.record_stream(address, stream));
                    }
                    fn begin_capture(device: DeviceId, first: u64, second: u64) {
                        status(|| ALLOCATOR.cache(device).map(|mut it| it.begin_capture((first, second))));
                    }
                    fn end_capture(device: DeviceId, first: u64, second: u64) {
                        status(|| ALLOCATOR.cache(device).map(|mut it| it.end_capture((first, second))));
                    }
                    fn statistics(device: DeviceId) -> Statistics {
                        contain_panics(|| ALLOCATOR.statistics(device)).unwrap_or_default()
                    }
                    fn reset_peaks(device: DeviceId) {
                        status(|| ALLOCATOR.update_stats(device, Stats::reset_peaks));
                    }
                    fn reset_totals(device: DeviceId) {
                        status(|| ALLOCATOR.update_stats(device, Stats::reset_totals));
                    }
                }
            })*}
        }
    };
}

export_variants!(Spill "spill", Managed "managed", Cpu "cpu", Async "async");

/// Host memory that `device` can use like its own, or null.
#[cfg(feature = "spill")]
#[unsafe(no_mangle)]
extern "C" fn vramreclaim_host_malloc(size: usize, device: DeviceId) -> usize {
    contain_panics(|| crate::ledger::allocate_on_host(device, size)).unwrap_or(0)
}

/// Waits for the device, and frees what `vramreclaim_host_malloc` returned.
#[cfg(feature = "spill")]
#[unsafe(no_mangle)]
extern "C" fn vramreclaim_host_free(address: usize) -> u32 {
    status(|| crate::ledger::free(address).map(drop))
}

/// Runs `work`, and returns 0 or a `cudaError_t`.
fn status(work: impl FnOnce() -> Result<()>) -> u32 {
    contain_panics(work).map_or_else(|error| error.cuda_code(), |()| 0)
}

/// Never inlined, so that its cleanup code stays out of the frame that throws.
#[inline(never)]
fn allocate(
    allocator: &Pluggable,
    size: isize,
    device: DeviceId,
    stream: StreamHandle,
) -> std::result::Result<usize, Option<Exception>> {
    let allocated = contain_panics(|| match usize::try_from(size) {
        Ok(0) => Ok(0),
        Ok(bytes) => allocator.allocate(bytes, device, stream),
        Err(_) => Err(Error::NegativeSize),
    });
    allocated.map_err(|error| exception_for(&error, allocator.variant, size, device))
}

/// Torch would take null for a tensor's address, and no other caller expects an exception.
#[cold]
fn exception_for(error: &Error, variant: Variant, size: isize, gpu: DeviceId) -> Option<Exception> {
    if !operators::torch_is_the_caller() {
        return None;
    }
    let (size, name) = (ByteSize(size.unsigned_abs() as u64), variant.name());
    let text = format!("The {name} allocator could not allocate {size} for GPU {gpu}: {error}.");
    if !error.is_exhaustion() {
        return Some(Class::find(exception::ERROR)?.instantiate(&text));
    }
    let class = Class::find(exception::OUT_OF_MEMORY).or_else(|| Class::find(exception::ERROR))?;
    // accelerate and Lightning know an OOM by these first words.
    Some(class.instantiate(&format!("CUDA out of memory. {text}")))
}
