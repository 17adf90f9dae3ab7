//! Puts the selected variant under torch's own cache, in place of `cudaMalloc` and `cudaFree`.
//!
//! Once installed, both stay: a segment must find its owner whatever has been selected since.
#![allow(unsafe_code)]

use std::mem::transmute;
use std::sync::OnceLock;

use vramreclaim_allocator::{Error, contain_panics, ledger, selection};
use vramreclaim_platform::cuda::Context;
use vramreclaim_platform::host::got::Import;
use vramreclaim_platform::host::libraries::open_loaded;

use crate::frameworks::torch::compat::{CUDA_LIBRARY, CURRENT_STREAM};

type Malloc = extern "C" fn(&mut usize, usize) -> u32;
type Free = extern "C" fn(usize) -> u32;

/// `c10::cuda::CUDAStream`.
#[repr(C)]
struct Stream {
    device: [i8; 2],
    id: i64,
}

struct Originals {
    malloc: Malloc,
    free: Free,
    current_stream: extern "C" fn(i8) -> Stream,
}

static ORIGINALS: OnceLock<Originals> = OnceLock::new();

/// Returns false, with torch untouched, if its library is not as expected.
pub fn install() -> bool {
    ORIGINALS.get().is_some() || find_and_redirect().is_some()
}

fn find_and_redirect() -> Option<()> {
    let malloc_slot = Import::find(CUDA_LIBRARY, "cudaMalloc")?;
    let free_slot = Import::find(CUDA_LIBRARY, "cudaFree")?;
    // SAFETY: the signatures are those in `cuda_runtime_api.h` and `CUDAStream.h`. The originals
    // are known before any call can arrive, and our free is in place before our first segment.
    unsafe {
        let current_stream = *open_loaded(CUDA_LIBRARY)?.get(CURRENT_STREAM).ok()?;
        ORIGINALS.get_or_init(|| Originals {
            malloc: transmute::<usize, Malloc>(malloc_slot.original),
            free: transmute::<usize, Free>(free_slot.original),
            current_stream,
        });
        free_slot.point_at(free as Free as usize);
        malloc_slot.point_at(malloc as Malloc as usize);
    }
    Some(())
}

extern "C" fn malloc(address: &mut usize, bytes: usize) -> u32 {
    let originals = ORIGINALS.wait();
    let Some(choice) = selection::current().filter(|_| bytes > 0) else {
        return (originals.malloc)(address, bytes);
    };
    let allocated = contain_panics(|| {
        let device = Context::current_device()?;
        // Torch does not retry while it captures a graph or warms one up, on a side stream.
        let retries = (originals.current_stream)(device as i8).id == 0;
        selection::allocate(choice, device, bytes, retries)
    });
    allocated.map(|segment| *address = segment).map_or_else(|error| error.cuda_code(), |()| 0)
}

extern "C" fn free(address: usize) -> u32 {
    match contain_panics(|| ledger::free(address)) {
        Ok(true) => 0,
        Ok(false) | Err(Error::Forked) => (ORIGINALS.wait().free)(address),
        Err(error) => error.cuda_code(),
    }
}
