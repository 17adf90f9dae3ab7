//! Cuts copies into loads of equal size, and shares them among threads.
#![allow(unsafe_code)]

use std::fs::File;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use itertools::Itertools;
use pyo3::prelude::*;

use super::lane::{Error, Lane};
use crate::error::ReclaimError;
use crate::gpu::driver::Context;
use crate::progress::Progress;

/// One huge page, so that no two threads fault the same one.
const LOAD_BYTES: usize = 2 << 20;
/// Past this the bus is the limit, and each thread pins two more buffers.
const MOST_THREADS: usize = 16;
/// A thread is worth its start, and pinning its buffers, only for this many loads.
const LOADS_PER_THREAD: usize = 8;
const CHECK_EVERY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub struct Memory {
    /// The GPU that must do the reading or writing; `None` for ordinary RAM.
    pub device: Option<u32>,
    pub address: usize,
}

#[derive(Clone, Copy)]
pub enum Sink<'a> {
    Memory(Memory),
    File { file: &'a File, offset: usize },
}

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub from: Memory,
    pub to: Sink<'a>,
    pub bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Pace {
    pub label: &'static str,
    pub interruptible: bool,
}

impl Job<'_> {
    fn device(&self) -> Option<u32> {
        match self.to {
            Sink::Memory(to) => self.from.device.or(to.device),
            Sink::File { .. } => self.from.device,
        }
    }

    /// The job cut wherever its destination crosses a multiple of `LOAD_BYTES`.
    fn pieces(self) -> impl Iterator<Item = Self> {
        let (Sink::Memory(Memory { address: start, .. }) | Sink::File { offset: start, .. }) =
            self.to;
        let cuts =
            ((start + 1).next_multiple_of(LOAD_BYTES) - start..self.bytes).step_by(LOAD_BYTES);
        [0].into_iter().chain(cuts).chain([self.bytes]).tuple_windows().map(move |(at, end)| Self {
            from: Memory { address: self.from.address + at, ..self.from },
            to: match self.to {
                Sink::Memory(to) => Sink::Memory(Memory { address: start + at, ..to }),
                Sink::File { file, .. } => Sink::File { file, offset: start + at },
            },
            bytes: end - at,
        })
    }
}

/// Runs every job, without the GIL. After an error or Ctrl-C the sources are untouched, and
/// nothing is still being written.
///
/// # Safety
/// Every range must stay valid, and be written by no one else, until this returns.
pub unsafe fn copy(py: Python<'_>, jobs: &[Job<'_>], pace: Pace) -> PyResult<()> {
    let progress = Progress::bytes(pace.label, jobs.iter().map(|job| job.bytes as u64).sum());
    let done = AtomicU64::new(0);
    for (device, jobs) in jobs.iter().into_group_map_by(|job| job.device()) {
        let shift = Shift {
            device,
            loads: pack(jobs.into_iter().copied()),
            next: AtomicUsize::new(0),
            stopped: AtomicBool::new(false),
            done: &done,
        };
        // SAFETY: the caller vouches for the ranges.
        unsafe { shift.supervise(py, &progress, pace.interruptible) }?;
    }
    Ok(())
}

/// Small pieces travel together, so that they share one wait for the device.
fn pack<'a>(jobs: impl Iterator<Item = Job<'a>>) -> Vec<Vec<Job<'a>>> {
    let (mut loads, mut room) = (Vec::<Vec<Job<'a>>>::new(), 0);
    for piece in jobs.flat_map(Job::pieces) {
        match loads.last_mut().filter(|_| piece.bytes <= room) {
            Some(load) => load.push(piece),
            None => {
                loads.push(vec![piece]);
                room = LOAD_BYTES;
            }
        }
        room -= piece.bytes;
    }
    // Writers to one file queue on its lock, so go across the files and not along each.
    loads.sort_by_key(|load| match load[0].to {
        Sink::File { offset, .. } => offset / LOAD_BYTES,
        Sink::Memory(_) => 0,
    });
    loads
}

/// The work for one device.
struct Shift<'a> {
    device: Option<u32>,
    loads: Vec<Vec<Job<'a>>>,
    next: AtomicUsize,
    stopped: AtomicBool,
    done: &'a AtomicU64,
}

impl Shift<'_> {
    /// # Safety
    /// As for [`copy`].
    unsafe fn supervise(
        &self,
        py: Python<'_>,
        progress: &Progress,
        interruptible: bool,
    ) -> PyResult<()> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = self.loads.len().div_ceil(LOADS_PER_THREAD).min(cores).min(MOST_THREADS);
        // The lanes' streams do not wait for the frameworks' streams.
        if let Some(device) = self.device {
            py.detach(|| Context::enter(device)?.synchronize())?;
        }
        thread::scope(|scope| {
            let (failures, failed) = mpsc::channel();
            let mut outcome = Ok(());
            for failures in vec![failures; threads] {
                // SAFETY: the caller vouches for the ranges.
                let work = move || unsafe { self.work() }.or_else(|error| failures.send(error));
                outcome = outcome.and(
                    thread::Builder::new().spawn_scoped(scope, work).map(drop).map_err(PyErr::from),
                );
            }
            let failed = Mutex::new(failed);
            loop {
                self.stopped.store(outcome.is_err(), Relaxed);
                match py.detach(|| {
                    failed.lock().map_or(Err(RecvTimeoutError::Disconnected), |failed| {
                        failed.recv_timeout(CHECK_EVERY)
                    })
                }) {
                    Ok(error) => {
                        outcome = outcome.and(Err(ReclaimError::new_err(format!(
                            "nothing was moved, because {error}"
                        ))))
                    }
                    Err(RecvTimeoutError::Disconnected) => return outcome,
                    Err(RecvTimeoutError::Timeout) if outcome.is_ok() => {
                        progress.set(self.done.load(Relaxed));
                        outcome = if interruptible { py.check_signals() } else { Ok(()) };
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                }
            }
        })
    }

    /// # Safety
    /// As for [`copy`].
    unsafe fn work(&self) -> Result<(), Error> {
        let mut lane = Lane::open(self.device, LOAD_BYTES)?;
        while let Some(load) =
            self.loads.get(self.next.fetch_add(1, Relaxed)).filter(|_| !self.stopped.load(Relaxed))
        {
            // SAFETY: the caller vouches for the ranges, and `pack` keeps a load within a buffer.
            unsafe { lane.send(load) }?;
            self.done.fetch_add(load.iter().map(|piece| piece.bytes as u64).sum(), Relaxed);
        }
        // SAFETY: as above.
        unsafe { lane.flush() }
    }
}
