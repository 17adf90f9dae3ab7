//! The public functions. Each goes one way: walk, plan, act, collect, trim, confirm, report.

mod collect;
pub mod free;
pub mod holders;
mod meter;
pub mod oom;
mod plan;
pub mod release;
mod run;
pub mod scope;
pub mod status;
