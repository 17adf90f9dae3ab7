//! One file or folder for each framework. Each registers the traits that it implements.

// Compiled with the tests, so that the example in the docs stays true.
#[cfg(test)]
#[path = "../../../examples/acme.rs"]
mod acme;
mod arrow;
mod cupy;
mod jax;
mod keras;
mod numba;
mod numpy;
mod pandas;
mod tensorflow;
pub mod torch;
