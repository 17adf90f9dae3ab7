//! Tells when a backward pass is under way, during which saved tensors must not be read.
//!
//! The engine frees them without the GIL, and may stop to wait for it halfway through, with the
//! node still pointing at a tensor it no longer owns. Reading that would free it twice.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::heap::reflect::{function_name, stack};

/// In less time than this, no other thread can have taken the GIL, started a pass and given it back.
const TOO_BRIEF_FOR_A_SWITCH: Duration = Duration::from_micros(20);
const ENTRY_POINT: &str = "_engine_run_backward";

#[derive(Default)]
pub struct EngineWatch(Cell<Option<(Instant, bool)>>);

impl EngineWatch {
    pub fn is_running(&self, py: Python<'_>) -> PyResult<bool> {
        let is_running = match self.0.get() {
            Some((asked, answer)) if asked.elapsed() < TOO_BRIEF_FOR_A_SWITCH => answer,
            _ => look(py)?,
        };
        self.0.set(Some((Instant::now(), is_running)));
        Ok(is_running)
    }
}

fn look(py: Python<'_>) -> PyResult<bool> {
    let own_id = py.import("_thread")?.call_method0("get_ident")?;
    for (id, innermost) in
        py.import("sys")?.call_method0("_current_frames")?.cast_into::<PyDict>()?
    {
        // Some libraries call the engine themselves, from a function with a name like this.
        if !id.eq(&own_id)? && function_name(&innermost)?.contains("backward") {
            return Ok(true);
        }
        if stack(innermost).any(|frame| function_name(&frame).is_ok_and(|name| name == ENTRY_POINT))
        {
            return Ok(true);
        }
    }
    Ok(false)
}
