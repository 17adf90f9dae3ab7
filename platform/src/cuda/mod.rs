//! The CUDA driver.
//!
//! Only [`device::init`] loads or starts it, which breaks `fork`. Only [`Context::enter_or_create`]
//! and [`Context::current_device`] create a context, which takes hundreds of MiB.

mod context;
pub mod device;
mod error;
mod guard;
pub(crate) mod loader;
pub mod memory;
pub mod pool;
pub mod stream;
pub mod vmm;

pub use context::Context;
pub use device::DeviceId;
pub use error::{Code, Error, Result};
pub(crate) use guard::Guard;
pub use guard::{drop_when_idle, retry_releases};
