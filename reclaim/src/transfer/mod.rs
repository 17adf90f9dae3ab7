//! Moving bytes between a GPU, RAM and disk. It knows no framework.

pub mod arrays;
pub mod away;
mod copy;
pub mod disk;
mod lane;
pub mod pages;
mod residence;
mod shelves;

pub use copy::{Job, Memory, Pace, Sink, copy};
pub use residence::Residence;
pub use shelves::Shelves;
