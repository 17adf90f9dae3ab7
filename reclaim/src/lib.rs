//! The native module behind `reclaim`. `docs/architecture.md` is its map.

#[macro_use]
mod base;
#[macro_use]
mod report;

mod actions;
mod bindings;
mod frameworks;
mod heap;
mod notebook;
mod offload;
mod pools;
mod survey;
mod traits;
