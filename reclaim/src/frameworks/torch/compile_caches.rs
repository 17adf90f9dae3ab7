//! `torch.compile`'s caches. Emptying them costs a recompilation, so it is done only when they
//! keep memory alive that nothing else wants.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::{CUDA_GRAPH, MODULE, compat};
use crate::base::{MIB, Role, imported, in_package};
use crate::heap::{HolderId, cpython, text};
use crate::notebook::Slot;
use crate::survey::Survey;

pub fn has_compiled(py: Python<'_>) -> PyResult<bool> {
    let Some(frames) = imported(py, compat::CONVERT_FRAME) else { return Ok(false) };
    frames.getattr("input_codes")?.getattr("seen")?.is_truthy()
}

/// What native code held while nothing was compiled is someone else's, and no reason to reset.
fn may_be_the_native_holder(survey: &Survey<'_>) -> PyResult<bool> {
    static SOMEONE_ELSES: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    let compiled = has_compiled(survey.heap.py())?;
    let is_native = survey.held_by(|holder| holder.role == Role::Native);
    let held = survey.heap.buffers().filter(|&(node, _)| is_native(node)).map(|(_, buffer)| buffer);
    let mut someone_elses = SOMEONE_ELSES.lock();
    if !compiled {
        *someone_elses = held.map(|buffer| buffer.address).collect();
        return Ok(false);
    }
    let ours = held.filter(|buffer| !someone_elses.contains(&buffer.address));
    Ok(ours.map(|buffer| buffer.bytes).sum::<u64>() >= MIB)
}

pub fn adopt(survey: &mut Survey<'_>) -> PyResult<()> {
    let py = survey.heap.py();
    let Some(dynamo) = imported(py, compat::DYNAMO).filter(|_| !survey.has_busy_thread()) else {
        return Ok(());
    };
    // Compiled code hangs off code objects, where only reference counts reveal it.
    let compiled = may_be_the_native_holder(survey)?;
    let is_compilers = |id: &HolderId| match survey.holder(*id).role {
        Role::Library => compat::COMPILER_PACKAGES
            .iter()
            .any(|package| in_package(&survey.holder(*id).name, package)),
        Role::Native => compiled,
        _ => false,
    };
    let ours: Vec<HolderId> = survey.ids().filter(is_compilers).collect();

    // With CUDA graphs the compiler holds buffers of its own for models that are still in use.
    let keeps_a_dead_model = {
        let is_ours = survey.ownership.any_holder(|id| ours.contains(&id));
        let is_unwanted = (survey.ownership)
            .every_holder(|id| ours.contains(&id) || survey.holder(id).role == Role::Hidden);
        survey.heap.all(MODULE).any(|node| is_ours(node) && is_unwanted(node))
    };
    if survey.heap.all(CUDA_GRAPH).next().is_some() && !keeps_a_dead_model {
        return Ok(());
    }

    for id in ours {
        let holder = &mut survey.holders[id as usize];
        holder.slots.push(Slot::method(dynamo.clone().into_any(), "reset"));
        if let Some(module) = imported(py, &holder.name) {
            holder.slots.extend(weak_caches(&module)?);
        }
        (holder.role, holder.is_cache) = (Role::Hidden, true);
        holder.name = "torch.compile's caches".into();
    }
    Ok(())
}

/// `reset()` leaves the weak-key caches, whose entries never expire if a value leads to its key.
fn weak_caches<'py>(module: &Bound<'py, PyModule>) -> PyResult<Vec<Slot<'py>>> {
    let weak =
        module.py().import("weakref")?.getattr("WeakKeyDictionary")?.cast_into::<PyType>()?;
    let globals = module.dict().iter();
    let caches = globals.filter(|(name, value)| {
        cpython::is_a(value, &weak) && text(name).is_some_and(|name| name.contains("cache"))
    });
    Ok(caches.map(|(_, cache)| Slot::method(cache, "clear")).collect())
}
