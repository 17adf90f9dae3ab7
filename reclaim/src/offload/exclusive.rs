//! Keeps other threads from memory between the proof that it is idle and its swap.
//!
//! A thread can come by a tensor only while it holds the GIL, and one that is at work on it without
//! the GIL shows in its reference counts. So the counts are checked, the bytes copied and the
//! pointers swapped without once releasing the GIL or running bytecode, which could release it.
//! Nor may an audited call be made, such as `sys._current_frames()`: an audit hook is bytecode.

use std::time::Duration;

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;

use crate::base::ReclaimError;
use crate::heap::cpython::{self, CollectorPause};
use crate::heap::{Thread, threads};
use crate::notebook::{OtherThreads, Progress};

/// Long enough for the kernel's I/O thread to send a progress bar.
const YIELD_FOR: Duration = Duration::from_millis(1);

pub struct Exclusive<'py> {
    py: Python<'py>,
    pub threads: Vec<Thread<'py>>,
    others: OtherThreads,
    /// A finalizer would run bytecode.
    _paused: CollectorPause<'py>,
}

impl<'py> Exclusive<'py> {
    pub fn enter(py: Python<'py>) -> PyResult<Self> {
        let (_paused, threads) = (CollectorPause::new(py), threads(py)?);
        Ok(Self { py, others: OtherThreads::among(&threads), threads, _paused })
    }

    pub fn has_user_threads(&self) -> bool {
        self.others == OtherThreads::Users
    }

    /// Draws the bar and heeds Ctrl-C. Both run bytecode, so beside a thread that could run the
    /// user's code there is no bar, and Ctrl-C is only noticed.
    pub(super) fn poll(
        &self,
        progress: &Progress,
        done: u64,
        is_interruptible: bool,
    ) -> PyResult<()> {
        if self.has_user_threads() {
            if is_interruptible && cpython::is_interrupted(self.py) {
                return self.py.check_signals().and(Err(PyKeyboardInterrupt::new_err(())));
            }
            return Ok(());
        }
        if is_interruptible {
            progress.set(done);
            self.py.check_signals()?;
        }
        if progress.is_shown() {
            self.py.detach(|| std::thread::sleep(YIELD_FOR));
        }
        Ok(())
    }

    /// Whether `poll` may have let the kernel's own threads in, which only read. It fails if one of
    /// them has started a thread that could write.
    pub(super) fn has_yielded(&self) -> PyResult<bool> {
        if self.has_user_threads() {
            return Ok(false);
        }
        match OtherThreads::now(self.py)? {
            OtherThreads::None => Ok(false),
            OtherThreads::Tooling => Ok(true),
            OtherThreads::Users => Err(Self::contended("moved")),
        }
    }

    /// For when the proof no longer holds. `action` is what was not done.
    pub fn contended(action: &str) -> PyErr {
        ReclaimError::new_err(format!(
            "nothing was {action}, because another thread was using it; stop that thread first"
        ))
    }
}
