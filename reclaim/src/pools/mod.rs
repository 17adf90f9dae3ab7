//! Memory that belongs to no framework.

mod default_pool;
mod own_allocators;
