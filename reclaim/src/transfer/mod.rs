//! Moving bytes between a GPU, RAM and disk. It knows no framework.

mod copy;
mod lane;
mod load;
pub mod pages;

pub use crate::offload::offloaded as away;
pub use copy::copy;
pub use load::{Job, Memory, Sink};
