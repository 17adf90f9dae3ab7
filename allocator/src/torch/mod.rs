//! All that depends on torch's binary interface.

#[cfg(any(feature = "async", feature = "cpu", feature = "managed", feature = "spill"))]
mod exception;
#[cfg(any(feature = "async", feature = "cpu", feature = "managed", feature = "spill"))]
mod exports;
pub(crate) mod operators;
pub mod pluggable;
