//! One thread's way across the bus: two small pinned buffers, one in flight while the processor
//! empties or fills the other. Pinning a whole model would take longer than copying it.

use std::os::unix::fs::FileExt;
use std::ptr::{self, null_mut};
use std::{io, mem, slice};

use cudarc::driver::sys::{CUstream, CUstream_flags};
use memmap2::{Advice, MmapMut};

use super::batch::{BATCH_BYTES, Job, Piece, Route, Sink};
use crate::cuda::loader::cuda;
use crate::cuda::{self, Context, DeviceId};
use crate::host::pages;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Driver(#[from] cuda::Error),
    #[error("the file could not be written ({0}). Free some disk space, or choose another folder")]
    Disk(#[from] io::Error),
    #[error("there was no RAM to copy through ({0}). Delete something, then try again")]
    Ram(io::Error),
}

pub struct CopyWorker<'a> {
    /// None for copies that no GPU takes part in.
    buffers: Vec<StagingBuffer<'a>>,
    // Declared last, so that it outlives the buffers.
    _staging: Option<Staging>,
}

impl<'a> CopyWorker<'a> {
    pub fn open(device: Option<DeviceId>) -> Result<Self, Error> {
        let staging = device.map(Staging::new).transpose()?;
        let buffers =
            staging.iter().flat_map(|staging| [0, 1].map(|half| StagingBuffer::new(staging, half)));
        Ok(Self { buffers: buffers.collect(), _staging: staging })
    }

    /// # Safety
    /// The ranges must stay valid until the worker is dropped.
    pub unsafe fn send(&mut self, batch: &'a [Piece<'a>]) -> Result<(), Error> {
        self.buffers.reverse();
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            match self.buffers.first_mut() {
                Some(buffer) => buffer.finish().and_then(|()| buffer.start(batch)),
                None => {
                    batch.iter().try_for_each(|piece| deliver(piece.job.from.address, &piece.job))
                }
            }
        }
    }

    /// # Safety
    /// As for `send`.
    pub unsafe fn flush(&mut self) -> Result<(), Error> {
        // SAFETY: the caller vouches for the ranges.
        self.buffers.iter_mut().try_for_each(|buffer| unsafe { buffer.finish() })
    }
}

/// Two buffers, and the context that they are pinned for. The driver takes seven times as long to
/// allocate pinned memory as to pin huge pages, and does it for one thread at a time.
struct Staging {
    pages: MmapMut,
    is_pinned: bool,
    _context: Context,
}

impl Staging {
    fn new(device: DeviceId) -> Result<Self, Error> {
        let context = Context::enter_existing(device)?;
        let mut pages = MmapMut::map_anon(2 * BATCH_BYTES).map_err(Error::Ram)?;
        // A fork would otherwise part the pages that we see from those that the GPU does.
        pages.advise(Advice::DontFork).map_err(Error::Ram)?;
        pages::prefer_huge(pages.as_ptr() as usize, pages.len());
        pages.fill(0);
        // SAFETY: the pages stay mapped until they are unpinned, and the context is current.
        let pinning =
            unsafe { cuda!(cuMemHostRegister_v2(pages.as_mut_ptr().cast(), pages.len(), 0)) };
        // On a full GPU that may fail. The copy then goes on, more slowly.
        Ok(Self { pages, is_pinned: pinning.is_ok(), _context: context })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if self.is_pinned {
            // SAFETY: the buffers have waited for their streams, and the context is still current.
            unsafe { cuda!(cuMemHostUnregister(self.pages.as_mut_ptr().cast())) }.ok();
        }
    }
}

struct StagingBuffer<'a> {
    address: usize,
    /// The default stream, if a full GPU would give no other.
    stream: CUstream,
    in_flight: &'a [Piece<'a>],
}

impl<'a> StagingBuffer<'a> {
    fn new(staging: &Staging, half: usize) -> Self {
        let (mut stream, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a local, and the staging's context is current.
        let created = unsafe { cuda!(cuStreamCreate(&mut stream, flags)) };
        Self {
            address: staging.pages.as_ptr() as usize + half * BATCH_BYTES,
            stream: created.map_or(null_mut(), |()| stream),
            in_flight: &[],
        }
    }

    /// # Safety
    /// As for [`CopyWorker::send`]; the buffer must be idle.
    unsafe fn start(&mut self, batch: &'a [Piece<'a>]) -> Result<(), Error> {
        self.in_flight = batch;
        for run in batch.chunk_by(|_, next| next.is_joined) {
            let (first, last) = (&run[0], &run[run.len() - 1]);
            let (staged, bytes) =
                (self.address + first.staged, last.staged + last.job.bytes - first.staged);
            // SAFETY: the caller vouches for the ranges, `pack` for the gaps between them, and the
            // buffer is ours while the buffer is idle.
            unsafe {
                match first.job.route() {
                    Route::OnHost => unreachable!("such a job gets a worker with no buffers"),
                    Route::OnGpu { from, to } => {
                        cuda!(cuMemcpyAsync(to as u64, from as u64, bytes, self.stream))
                    }
                    Route::FromGpu(from) => {
                        cuda!(cuMemcpyDtoHAsync_v2(staged as _, from as u64, bytes, self.stream))
                    }
                    Route::ToGpu(to) => {
                        for Piece { job, staged, .. } in run {
                            let staged = (self.address + staged) as *mut u8;
                            ptr::copy_nonoverlapping(
                                job.from.address as *const u8,
                                staged,
                                job.bytes,
                            );
                        }
                        cuda!(cuMemcpyHtoDAsync_v2(to as u64, staged as _, bytes, self.stream))
                    }
                }?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`CopyWorker::send`].
    unsafe fn finish(&mut self) -> Result<(), Error> {
        let batch = mem::take(&mut self.in_flight);
        let mut arrived =
            batch.iter().filter(|piece| matches!(piece.job.route(), Route::FromGpu(_)));
        // SAFETY: after the wait, the buffer holds what `start` asked the device for.
        unsafe {
            cuda!(cuStreamSynchronize(self.stream))?;
            arrived.try_for_each(|piece| deliver(self.address + piece.staged, &piece.job))
        }
    }
}

impl Drop for StagingBuffer<'_> {
    fn drop(&mut self) {
        // SAFETY: the context is still current, and the wait ends any use of the buffer.
        unsafe {
            cuda!(cuStreamSynchronize(self.stream)).ok();
            if !self.stream.is_null() {
                cuda!(cuStreamDestroy_v2(self.stream)).ok();
            }
        }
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
            Sink::Memory { at: to, .. } => {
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
