//! Tells when another thread may be letting go of a gradient or a saved tensor.
//!
//! Torch frees the tensor first and clears the pointer to it afterwards, and may give up the GIL
//! in between. Reading the pointer then would free the tensor twice.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::frameworks::torch::compat;
use crate::heap::{Thread, cpython, function_name, stack, threads};

/// In less time than this, no other thread can have taken the GIL, run and given it back.
const TOO_BRIEF_FOR_A_SWITCH: Duration = Duration::from_micros(20);

#[derive(Default)]
pub struct BackwardWatch(Cell<Option<(Instant, bool)>>);

impl BackwardWatch {
    pub fn no_backward_running(&self, py: Python<'_>) -> bool {
        let no_backward_running = match self.0.get() {
            Some((asked, answer)) if asked.elapsed() < TOO_BRIEF_FOR_A_SWITCH => answer,
            _ => matches!(finds_activity(py), Ok(false)),
        };
        self.0.set(Some((Instant::now(), no_backward_running)));
        no_backward_running
    }
}

fn finds_activity(py: Python<'_>) -> PyResult<bool> {
    let threads = threads(py)?;
    for thread in threads.iter().filter(|thread| !thread.is_ours) {
        if handles_gradients(&thread.innermost)? {
            return Ok(true);
        }
    }
    Ok(is_backward_running(&threads))
}

/// A pass runs on the engine's own threads too, so even ours counts.
pub fn is_backward_running(threads: &[Thread<'_>]) -> bool {
    threads.iter().flat_map(|thread| stack(thread.innermost.clone())).any(|it| runs_backward(&it))
}

pub fn runs_backward(frame: &Bound<'_, PyAny>) -> bool {
    function_name(frame).is_ok_and(|name| name == compat::RUN_BACKWARD)
}

pub fn another_thread_uses_torch(py: Python<'_>) -> PyResult<bool> {
    let others = threads(py)?.into_iter().filter(|thread| !thread.is_ours);
    let mut frames = others.flat_map(|thread| stack(thread.innermost));
    Ok(frames.any(|frame| {
        frame.getattr("f_globals").and_then(|globals| globals.contains("torch")).unwrap_or(true)
    }))
}

/// Whether the frame's code sets `.grad`, or calls the engine itself, as some libraries do.
fn handles_gradients(frame: &Bound<'_, PyAny>) -> PyResult<bool> {
    let names = cpython::frame_code(frame)?.getattr("co_names")?;
    Ok(names.contains("grad")? || names.contains("setattr")? || names.contains("run_backward")?)
}
