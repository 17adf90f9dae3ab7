//! The public functions. Each goes one way: walk, plan, act, collect, trim, confirm, report.

mod arguments;
pub mod close;
mod collect;
pub mod free;
pub mod growth;
pub mod history;
pub mod holders;
mod meter;
mod move_plan;
pub mod moves;
pub mod oom;
mod plan;
mod plan_check;
pub mod release;
pub mod retry;
mod run;
pub mod scope;
pub mod status;
pub mod track;
pub mod use_allocator;
