//! Patches the GOT entry of torch's `cudaMemcpyAsync`. Between GPUs without peer access, that call
//! mishandles VMM memory, which needs `cudaMemcpyPeerAsync`.
#![allow(unsafe_code)]

use std::mem::transmute;
use std::sync::OnceLock;

use vramreclaim_platform::host::got::Import;

use crate::frameworks::torch::compat::{CUDA_LIBRARY, KERNEL_LIBRARY};

const DEVICE_TO_DEVICE: u32 = 3;

type CopyAsync = extern "C" fn(usize, usize, usize, u32, usize) -> u32;
type CopyToPeer = extern "C" fn(usize, i32, usize, i32, usize, usize) -> u32;
type Describe = extern "C" fn(&mut Attributes, usize) -> u32;

/// `cudaPointerAttributes`, with room for the fields that CUDA 13 has reserved.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    memory_type: u32,
    device: i32,
    rest: [usize; 16],
}

static ORIGINALS: OnceLock<(CopyAsync, CopyToPeer, Describe)> = OnceLock::new();

/// Returns false, with torch untouched, if its libraries are not as expected.
pub fn redirect() -> bool {
    ORIGINALS.get().is_some() || find_and_redirect().is_some()
}

fn find_and_redirect() -> Option<()> {
    let slot = Import::find(CUDA_LIBRARY, "cudaMemcpyAsync")?;
    let to_peer = Import::find(CUDA_LIBRARY, "cudaMemcpyPeerAsync")?.original;
    let describe = Import::find(KERNEL_LIBRARY, "cudaPointerGetAttributes")?.original;
    // SAFETY: the signatures are those in `cuda_runtime_api.h`, and the originals are known before
    // any call can arrive.
    unsafe {
        let plain = transmute::<usize, CopyAsync>(slot.original);
        let to_peer = transmute::<usize, CopyToPeer>(to_peer);
        ORIGINALS.get_or_init(|| (plain, to_peer, transmute::<usize, Describe>(describe)));
        slot.point_at(copy as CopyAsync as usize);
    }
    Some(())
}

extern "C" fn copy(to: usize, from: usize, bytes: usize, kind: u32, stream: usize) -> u32 {
    let (plain, to_peer, describe) = ORIGINALS.wait();
    let device = |address| {
        let mut attributes = Attributes::default();
        (kind == DEVICE_TO_DEVICE && describe(&mut attributes, address) == 0)
            .then_some(attributes.device)
    };
    match (device(to), device(from)) {
        (Some(target @ 0..), Some(source @ 0..)) if target != source => {
            to_peer(to, target, from, source, bytes, stream)
        }
        _ => plain(to, from, bytes, kind, stream),
    }
}
