//! Garbage collection: of everything, or of only what a survey could not prove alive.

use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use crate::heap::cpython;

/// Python 3.12 keeps a few hundred objects frozen itself; a real freeze takes many thousands.
const FROZEN_BY_PYTHON: usize = 1000;

/// A collection that is about to happen.
pub struct Collection<'py> {
    gc: Bound<'py, PyModule>,
    narrowed: bool,
}

impl<'py> Collection<'py> {
    pub fn full(py: Python<'py>) -> PyResult<Self> {
        Ok(Self { gc: py.import("gc")?, narrowed: false })
    }

    /// A collection of `suspects` and of what is made from now on. The walk has just shown the
    /// rest to be alive, so it is frozen for the moment, which spares the collector its own walk.
    pub fn narrowed(py: Python<'py>, suspects: &[&Bound<'py, PyAny>]) -> PyResult<Self> {
        let mut this = Self::full(py)?;
        if !this.library_has_frozen()? {
            this.gc.call_method0("freeze")?;
            this.narrowed = true;
            suspects.iter().for_each(|object| cpython::thaw(object));
        }
        Ok(this)
    }

    pub fn run(self) -> PyResult<()> {
        if self.narrowed || !self.library_has_frozen()? {
            self.gc.call_method0("collect").map(drop)
        } else {
            self.collect_frozen_too()
        }
    }

    fn library_has_frozen(&self) -> PyResult<bool> {
        Ok(self.gc.call_method0("get_freeze_count")?.extract::<usize>()? > FROZEN_BY_PYTHON)
    }

    /// What was frozen and survives is frozen again, and nothing else is.
    fn collect_frozen_too(&self) -> PyResult<()> {
        let tracked = || self.gc.call_method0("get_objects")?.try_iter();
        let address = |object: &Bound<'_, PyAny>| object.as_ptr().addr();
        let unfrozen: FxHashSet<usize> =
            tracked()?.flatten().map(|object| address(&object)).collect();
        self.gc.call_method0("unfreeze")?;
        self.gc.call_method0("collect")?;
        let survivors = tracked()?;
        self.gc.call_method0("freeze")?;
        for object in survivors.flatten().filter(|object| unfrozen.contains(&address(object))) {
            cpython::thaw(&object);
        }
        Ok(())
    }
}

impl Drop for Collection<'_> {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.narrowed.then(|| self.gc.call_method0("unfreeze")) {
            error.write_unraisable(self.gc.py(), None);
        }
    }
}
