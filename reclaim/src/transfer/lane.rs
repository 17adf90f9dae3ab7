//! One thread's way across the bus: two small pinned buffers, one in flight while the processor
//! empties or fills the other. Pinning a whole model would take longer than copying it.
#![allow(unsafe_code)]

use std::os::unix::fs::FileExt;
use std::ptr::{self, null_mut};
use std::{io, mem, slice};

use cudarc::driver::sys::{CUstream, CUstream_flags};

use super::{Job, Memory, Sink};
use crate::gpu::driver::{self, Context, call};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Driver(#[from] driver::Error),
    #[error("the file could not be written ({0}). Free some disk space, or choose another folder")]
    Disk(#[from] io::Error),
}

pub struct Lane<'a> {
    /// None for copies that no GPU takes part in.
    slots: Vec<Slot<'a>>,
    // Declared last, so that it outlives the slots.
    _context: Option<Context>,
}

impl<'a> Lane<'a> {
    pub fn open(device: Option<u32>, slot_bytes: usize) -> Result<Self, Error> {
        let context = device.map(Context::enter).transpose()?;
        let slots = context
            .iter()
            .flat_map(|context| [Slot::new(context, slot_bytes), Slot::new(context, slot_bytes)])
            .collect();
        Ok(Self { slots, _context: context })
    }

    /// # Safety
    /// The ranges must stay valid until the lane is dropped, and together fit one slot.
    pub unsafe fn send(&mut self, load: &'a [Job<'a>]) -> Result<(), Error> {
        self.slots.reverse();
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            match self.slots.first_mut() {
                Some(slot) => slot.finish().and_then(|()| slot.start(load)),
                None => load.iter().try_for_each(|piece| deliver(piece.from.address, piece)),
            }
        }
    }

    /// # Safety
    /// As for `send`.
    pub unsafe fn flush(&mut self) -> Result<(), Error> {
        // SAFETY: the caller vouches for the ranges.
        self.slots.iter_mut().try_for_each(|slot| unsafe { slot.finish() })
    }
}

struct Slot<'a> {
    buffer: usize,
    /// The buffer, if the driver would not pin one.
    pageable: Option<Vec<u8>>,
    stream: CUstream,
    in_flight: &'a [Job<'a>],
}

impl<'a> Slot<'a> {
    /// On a full GPU either request may fail. The copy then goes on, more slowly, without it.
    fn new(_: &Context, bytes: usize) -> Self {
        let (mut pinned, mut stream) = (null_mut(), null_mut());
        // SAFETY: the pointers are to locals, and a context is current.
        let (is_pinned, has_stream) = unsafe {
            let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            (
                call!(cuMemHostAlloc(&mut pinned, bytes, 0)).is_ok(),
                call!(cuStreamCreate(&mut stream, flags)).is_ok(),
            )
        };
        let mut pageable = (!is_pinned).then(|| vec![0; bytes]);
        let buffer =
            pageable.as_mut().map_or(pinned as usize, |buffer| buffer.as_mut_ptr() as usize);
        Self {
            buffer,
            pageable,
            stream: if has_stream { stream } else { null_mut() },
            in_flight: &[],
        }
    }

    /// Each piece, with its place in the buffer.
    fn staged(&self, load: &'a [Job<'a>]) -> impl Iterator<Item = (usize, &'a Job<'a>)> + use<'a> {
        load.iter()
            .scan(self.buffer, |next, piece| Some((mem::replace(next, *next + piece.bytes), piece)))
    }

    /// # Safety
    /// As for [`Lane::send`]; the slot must be idle.
    unsafe fn start(&mut self, load: &'a [Job<'a>]) -> Result<(), Error> {
        self.in_flight = load;
        for (staged, piece) in self.staged(load) {
            let from = piece.from.address;
            // SAFETY: the caller vouches for the ranges, and the buffer is ours while the slot is idle.
            unsafe {
                match (on_device(piece.to), piece.from.device) {
                    (Some(to), Some(_)) => {
                        call!(cuMemcpyAsync(to as u64, from as u64, piece.bytes, self.stream))
                    }
                    (None, _) => call!(cuMemcpyDtoHAsync_v2(
                        staged as _,
                        from as u64,
                        piece.bytes,
                        self.stream
                    )),
                    (Some(to), None) => {
                        ptr::copy_nonoverlapping(from as *const u8, staged as *mut u8, piece.bytes);
                        call!(cuMemcpyHtoDAsync_v2(
                            to as u64,
                            staged as _,
                            piece.bytes,
                            self.stream
                        ))
                    }
                }?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Lane::send`].
    unsafe fn finish(&mut self) -> Result<(), Error> {
        let load = mem::take(&mut self.in_flight);
        // SAFETY: after the wait, the buffer holds what `start` asked the device for.
        unsafe {
            call!(cuStreamSynchronize(self.stream))?;
            let mut arrived = self.staged(load).filter(|(_, piece)| on_device(piece.to).is_none());
            arrived.try_for_each(|(staged, piece)| deliver(staged, piece))
        }
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        // SAFETY: the context is still current, and the wait ends any use of the buffer.
        unsafe {
            call!(cuStreamSynchronize(self.stream)).ok();
            if !self.stream.is_null() {
                call!(cuStreamDestroy_v2(self.stream)).ok();
            }
            if self.pageable.is_none() {
                call!(cuMemFreeHost(self.buffer as _)).ok();
            }
        }
    }
}

fn on_device(sink: Sink<'_>) -> Option<usize> {
    match sink {
        Sink::Memory(Memory { device: Some(_), address }) => Some(address),
        _ => None,
    }
}

/// Copies from RAM at `from` to the piece's destination, which is RAM or a file.
///
/// # Safety
/// Both ranges must be valid for `piece.bytes`.
unsafe fn deliver(from: usize, piece: &Job<'_>) -> Result<(), Error> {
    // SAFETY: the caller vouches for the ranges, and a destination is always fresh memory.
    unsafe {
        match piece.to {
            Sink::Memory(to) => {
                ptr::copy_nonoverlapping(from as *const u8, to.address as *mut u8, piece.bytes)
            }
            Sink::File { file, offset } => file.write_all_at(
                slice::from_raw_parts(from as *const u8, piece.bytes),
                offset as u64,
            )?,
        }
    }
    Ok(())
}
