//! A full collection, which also reaches the garbage that `gc.freeze()` hid.

use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use crate::heap::raw;

/// Python 3.12 keeps a few hundred objects frozen itself; a real freeze takes many thousands.
const FROZEN_BY_PYTHON: usize = 1000;

pub fn collect(py: Python<'_>) -> PyResult<()> {
    let gc = py.import("gc")?;
    if gc.call_method0("get_freeze_count")?.extract::<usize>()? <= FROZEN_BY_PYTHON {
        return gc.call_method0("collect").map(drop);
    }
    // What was frozen and survives is frozen again, and nothing else is.
    let tracked = || gc.call_method0("get_objects")?.try_iter();
    let unfrozen: FxHashSet<usize> =
        tracked()?.map(|object| Ok(object?.as_ptr().addr())).collect::<PyResult<_>>()?;
    gc.call_method0("unfreeze")?;
    gc.call_method0("collect")?;
    let survivors = tracked()?;
    gc.call_method0("freeze")?;
    survivors
        .flatten()
        .filter(|object| unfrozen.contains(&object.as_ptr().addr()))
        .for_each(|object| raw::thaw(&object));
    Ok(())
}
