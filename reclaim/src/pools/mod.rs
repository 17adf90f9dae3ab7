//! Memory that belongs to no framework.

mod default_pool;
mod malloc;
mod own_allocators;
