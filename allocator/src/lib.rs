//! CUDA allocators for PyTorch. Each [`Variant`] is a stack of policies over a backing, and every
//! segment that it takes is in the [`ledger`]. There are two ways in:
//!
//! - [`selection`] hands out segments, to a framework that has a cache of its own;
//! - [`torch::pluggable`] puts our [`cache`] on top, and [`torch::exports`] gives that a C interface.

mod backing;
pub mod cache;
mod error;
pub mod ledger;
pub mod pager;
mod policy;
mod request;
pub mod selection;
pub mod torch;
mod variant;

pub use error::{Error, Result, contain_panics};
pub use policy::{EVICTOR, Shortage};
pub use request::Usage;
pub use variant::Variant;
