//! What every other folder may use. It knows no heap, no shell and no framework.

pub mod allocator_libraries;
pub mod error;
pub mod gpu;
pub mod malloc;
pub mod modules;
pub mod notes;
pub mod place;
pub mod ram;
#[macro_use]
pub mod registry;
pub mod role;
