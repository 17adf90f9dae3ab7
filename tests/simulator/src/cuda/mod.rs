//! The driver API. Signatures follow `cuda.h`, with handles as integers.

pub mod allocation;
pub mod contexts;
pub mod copies;
pub mod graphs;
mod mapping;
mod pools;
pub mod streams;
