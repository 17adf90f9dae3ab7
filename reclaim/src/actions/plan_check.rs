//! Weak references to a survey's buffers, which show afterwards whether the plan came true.

use fixedbitset::FixedBitSet;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;

use super::plan::{Plan, WORTH_DROPPING_BYTES};
use crate::survey::Survey;

/// Of smaller buffers, one stands for all that have the same holders.
const WATCHED_FROM_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub struct PlanCheck<'py> {
    freed: Vec<Bound<'py, PyWeakrefReference>>,
    kept: Vec<Bound<'py, PyWeakrefReference>>,
    /// A large buffer that should go cannot be weakly referenced.
    has_gaps: bool,
}

impl<'py> PlanCheck<'py> {
    pub fn new(survey: &Survey<'py>, plan: &Plan) -> Self {
        let mut this = Self::default();
        let mut watched_sets = FixedBitSet::with_capacity(survey.ownership.sets.len());
        for (node, buffer) in survey.heap.buffers() {
            let is_freed = plan.frees(node);
            // A borrowed buffer may be a proxy that lives only as long as the walk.
            if buffer.borrowed && !is_freed
                || watched_sets.put(survey.ownership.set(node) as usize)
                    && buffer.bytes < WATCHED_FROM_BYTES
            {
                continue;
            }
            match PyWeakrefReference::new(survey.heap.object(node)) {
                Ok(weak) if is_freed => this.freed.push(weak),
                Ok(weak) => this.kept.push(weak),
                Err(_) => this.has_gaps |= is_freed && buffer.bytes >= WORTH_DROPPING_BYTES,
            }
        }
        this
    }

    /// What should have gone and has not. Only native code may hold it, where no walk would find it.
    pub fn survivors(&self) -> Vec<Bound<'py, PyAny>> {
        self.freed.iter().filter_map(|weak| weak.upgrade()).collect()
    }

    pub fn came_true(&self) -> bool {
        !self.has_gaps
            && self.survivors().is_empty()
            && self.kept.iter().all(|weak| weak.upgrade().is_some())
    }
}
