//! All that depends on torch's binary interface.
#![allow(unsafe_code)]

pub mod exception;
pub mod exports;
pub(crate) mod operators;
pub mod pluggable;
