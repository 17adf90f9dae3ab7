//! What vramreclaim asks of the operating system.

pub mod host;
