//! CUDA allocators for PyTorch. Each [`Variant`] is one backing with two ways in:
//!
//! - [`ledger`] hands out large pieces, to a framework that has a cache of its own;
//! - [`torch::pluggable`] puts our [`cache`] on top, and a cargo feature exports it as `custom_malloc` and
//!   `custom_free`.

mod backing;
pub mod cache;
mod code;
mod driver;
pub mod entry_point;
mod error;
mod fork;
pub mod ledger;
pub mod selection;
pub mod torch;
mod variant;

pub use code::Code;
pub use driver::adopt_current_device;
pub use error::{Error, Result, contain_panics};
pub use fork::require_parent;
pub use ledger as segments;
pub use variant::Variant;

#[cfg(any(
    all(feature = "async", any(feature = "cpu", feature = "managed", feature = "spill")),
    all(feature = "cpu", any(feature = "managed", feature = "spill")),
    all(feature = "managed", feature = "spill"),
))]
compile_error!(
    "a library holds one variant: choose one of the features managed, cpu, async and spill, as in \
     `--no-default-features --features managed`"
);
