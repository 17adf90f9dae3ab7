//! Moving bytes between a GPU, RAM and disk. It knows no framework.

pub mod arrays;
pub mod away;
mod copy;
pub mod disk;
mod lane;
mod load;
pub mod pages;
mod residence;
mod shelves;

pub use copy::{Pace, copy};
pub use load::{Job, Memory, Sink};
pub use residence::Residence;
pub use shelves::Shelves;
