//! The driver API. Signatures follow `cuda.h`, with handles as integers.

mod allocation;
mod contexts;
mod copies;
mod graphs;
mod mapping;
mod pools;
mod streams;
