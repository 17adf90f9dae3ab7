//! All that vramreclaim asks of the CUDA driver and the operating system. It knows no Python, and
//! makes no decisions.
#![allow(unsafe_code)]

pub mod copy;
pub mod cuda;
pub mod host;
