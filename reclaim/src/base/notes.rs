//! What a report says beside its figures.

use itertools::Itertools;
use pyo3::PyErr;

/// Lines for a report, each once.
#[derive(Default)]
pub struct Notes(Vec<String>);

impl Notes {
    pub fn add(&mut self, note: impl Into<String>) {
        self.0.push(note.into());
    }

    /// A broken framework fails at every step, and the first failure says it all.
    pub fn add_failure(&mut self, framework: &str, task: &str, error: &PyErr) {
        let opening = format!("{framework} could not ");
        if !self.0.iter().any(|note| note.starts_with(&opening)) {
            self.add(format!("{opening}{task}: {error}"));
        }
    }

    pub fn into_lines(self) -> Vec<String> {
        self.0.into_iter().unique().collect()
    }
}
