//! Memory that belongs to no framework.

mod default_pool;
mod host_pages;
mod malloc;
mod own_allocators;
