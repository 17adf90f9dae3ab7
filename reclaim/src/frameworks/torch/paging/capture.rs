//! Patches torch's GOT entries for the start and end of a graph capture, which nothing else reveals.
#![allow(unsafe_code)]

use std::mem::transmute;
use std::sync::OnceLock;

use vramreclaim_platform::host::got::Import;

use crate::frameworks::torch::compat::KERNEL_LIBRARY;
use crate::traits::note_capture;

type Begin = extern "C" fn(usize, u32) -> u32;
type End = extern "C" fn(usize, usize) -> u32;

static ORIGINALS: OnceLock<(Begin, End)> = OnceLock::new();

/// Returns false, with torch untouched, if its library is not as expected.
pub fn watch() -> bool {
    ORIGINALS.get().is_some() || find_and_redirect().is_some()
}

fn find_and_redirect() -> Option<()> {
    let begin_slot = Import::find(KERNEL_LIBRARY, "cudaStreamBeginCapture")?;
    let end_slot = Import::find(KERNEL_LIBRARY, "cudaStreamEndCapture")?;
    // SAFETY: the signatures are those in `cuda_runtime_api.h`, and the originals are known before
    // any call can arrive.
    unsafe {
        let original = transmute::<usize, Begin>(begin_slot.original);
        ORIGINALS.get_or_init(|| (original, transmute::<usize, End>(end_slot.original)));
        end_slot.point_at(end as End as usize);
        begin_slot.point_at(begin as Begin as usize);
    }
    Some(())
}

extern "C" fn begin(stream: usize, mode: u32) -> u32 {
    let code = (ORIGINALS.wait().0)(stream, mode);
    if code == 0 {
        note_capture(stream, true);
    }
    code
}

extern "C" fn end(stream: usize, graph: usize) -> u32 {
    let code = (ORIGINALS.wait().1)(stream, graph);
    note_capture(stream, false);
    code
}
