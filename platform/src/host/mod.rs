//! The operating system.

mod cgroup;
pub mod got;
pub mod libraries;
pub mod ram;
