//! Changing the storage under tensors: moves, releases and compaction.

mod allocate;
pub mod compact;
pub mod data_ptr;
pub mod gate;
pub mod mover;
pub mod origin;
mod parked_models;
mod rebind;
pub mod releaser;
mod tombstone;
