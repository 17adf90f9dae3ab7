//! Shares the batches of a copy among threads, and watches for errors.

mod batch;
mod staging;

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use itertools::Itertools;

use crate::cuda::{Context, DeviceId, memory};
pub use batch::{Job, Memory, Sink};
use batch::{Piece, pack};
use staging::CopyWorker;
pub use staging::Error;

/// Past this the bus is the limit, and each thread pins two more buffers.
const MAX_THREADS: usize = 16;
/// A thread is worth its start, and pinning its buffers, only for this many batches.
const BATCHES_PER_THREAD: usize = 8;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Told the bytes copied so far, on the calling thread. It may stop the copy.
type Poll<'a> = &'a mut dyn FnMut(u64) -> ControlFlow<()>;

/// Runs every job, unless `poll` stops it. Whatever the outcome, the sources are untouched and
/// nothing is still being written.
///
/// # Safety
/// Every range must stay valid, and be written by no one else, until this returns.
pub unsafe fn copy(jobs: &[Job<'_>], poll: Poll<'_>) -> Result<(), Error> {
    let done = AtomicU64::new(0);
    for (device, jobs) in jobs.iter().into_group_map_by(|job| job.device()) {
        let context = device.map(Context::enter_existing).transpose()?;
        let batches = pack(jobs.into_iter().copied(), |address| {
            memory::allocation_at(context.as_ref()?, address)
        });
        drop(context);
        let copy = DeviceCopy {
            device,
            batches,
            next: AtomicUsize::new(0),
            stopped: AtomicBool::new(false),
            done: &done,
        };
        // SAFETY: the caller vouches for the ranges.
        unsafe { copy.supervise(poll) }?;
        if copy.stopped.load(Relaxed) {
            break;
        }
    }
    Ok(())
}

/// The work for one device.
struct DeviceCopy<'a> {
    device: Option<DeviceId>,
    batches: Vec<Vec<Piece<'a>>>,
    next: AtomicUsize,
    stopped: AtomicBool,
    done: &'a AtomicU64,
}

impl DeviceCopy<'_> {
    /// # Safety
    /// As for [`copy`].
    unsafe fn supervise(&self, poll: Poll<'_>) -> Result<(), Error> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = self.batches.len().div_ceil(BATCHES_PER_THREAD).min(cores).min(MAX_THREADS);
        // The workers' streams do not wait for the frameworks' streams.
        if let Some(device) = self.device {
            Context::enter_existing(device)?.synchronize()?;
        }
        thread::scope(|scope| {
            let (failures, failed) = mpsc::channel();
            let mut outcome = Ok(());
            for failures in vec![failures; threads] {
                // SAFETY: the caller vouches for the ranges.
                let work = move || unsafe { self.work() }.or_else(|error| failures.send(error));
                outcome = outcome.and(
                    thread::Builder::new().spawn_scoped(scope, work).map(drop).map_err(Error::Ram),
                );
            }
            loop {
                self.stopped.fetch_or(outcome.is_err(), Relaxed);
                match failed.recv_timeout(POLL_INTERVAL) {
                    Ok(error) => outcome = outcome.and(Err(error)),
                    Err(RecvTimeoutError::Disconnected) => return outcome,
                    Err(RecvTimeoutError::Timeout) if self.stopped.load(Relaxed) => {}
                    Err(RecvTimeoutError::Timeout) => {
                        self.stopped.store(poll(self.done.load(Relaxed)).is_break(), Relaxed);
                    }
                }
            }
        })
    }

    /// # Safety
    /// As for [`copy`].
    unsafe fn work(&self) -> Result<(), Error> {
        let mut worker = CopyWorker::open(self.device)?;
        while let Some(batch) = self
            .batches
            .get(self.next.fetch_add(1, Relaxed))
            .filter(|_| !self.stopped.load(Relaxed))
        {
            // SAFETY: the caller vouches for the ranges.
            unsafe { worker.send(batch) }?;
            self.done.fetch_add(batch.iter().map(|piece| piece.job.bytes as u64).sum(), Relaxed);
        }
        // SAFETY: as above.
        unsafe { worker.flush() }
    }
}
