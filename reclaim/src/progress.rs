//! A progress bar for anything that takes over half a second.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle, TermLike};
use pyo3::prelude::*;

const QUIET_FOR: Duration = Duration::from_millis(500);
const DRAWS_PER_SECOND: u8 = 10;
const COLUMNS: u16 = 78;

/// Erases itself when dropped.
pub struct Progress {
    bar: ProgressBar,
    started: Instant,
}

impl Progress {
    pub fn bytes(label: &'static str, total: u64) -> Self {
        Self::new(label, Some(total), "{msg} [{bar:24}] {bytes}/{total_bytes}, {bytes_per_sec}")
    }

    pub fn objects(label: &'static str) -> Self {
        Self::new(label, None, "{msg}: {human_pos} objects")
    }

    fn new(label: &'static str, total: Option<u64>, template: &str) -> Self {
        let style = ProgressStyle::with_template(template).expect("the templates are constants");
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden());
        Self {
            bar: bar.with_style(style.progress_chars("=> ")).with_message(label),
            started: Instant::now(),
        }
    }

    pub fn set(&self, done: u64) {
        if self.bar.is_hidden() && self.started.elapsed() >= QUIET_FOR {
            let target =
                ProgressDrawTarget::term_like_with_hz(Box::<Stderr>::default(), DRAWS_PER_SECOND);
            self.bar.set_draw_target(target);
        }
        self.bar.set_position(done);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// Python's `sys.stderr`. A notebook cell is no terminal, and understands only `\r`.
#[derive(Debug, Default)]
struct Stderr {
    columns_used: AtomicUsize,
}

impl Stderr {
    fn call(method: &str, text: Option<&str>) -> io::Result<()> {
        Python::attach(|py| {
            let stream = py.import("sys")?.getattr("stderr")?;
            let outcome = stream.call_method1(method, pyo3::types::PyTuple::new(py, text)?);
            // indicatif would swallow a Ctrl-C that arrived while Python was writing.
            if outcome.as_ref().is_err_and(|error| {
                error.is_instance_of::<pyo3::exceptions::PyKeyboardInterrupt>(py)
            }) {
                py.import("_thread")?.call_method0("interrupt_main")?;
            }
            outcome.map(drop)
        })
        .map_err(io::Error::from)
    }
}

impl TermLike for Stderr {
    fn width(&self) -> u16 {
        COLUMNS
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        self.columns_used.fetch_add(text.len(), Relaxed);
        Self::call("write", Some(text))
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        self.write_str(text)
    }

    fn clear_line(&self) -> io::Result<()> {
        let blanks = " ".repeat(self.columns_used.swap(0, Relaxed).min(COLUMNS.into()));
        Self::call("write", Some(&format!("\r{blanks}\r")))
    }

    fn flush(&self) -> io::Result<()> {
        Self::call("flush", None)
    }

    // The bar is one line, so the cursor never has to move.
    fn move_cursor_up(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_down(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_right(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_left(&self, _: usize) -> io::Result<()> {
        Ok(())
    }
}
