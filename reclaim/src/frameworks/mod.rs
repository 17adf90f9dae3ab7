//! One file or folder for each framework. Each registers the traits that it implements.

mod arrow;
mod cupy;
mod jax;
mod keras;
mod numba;
mod numpy;
mod pandas;
mod tensorflow;
#[cfg(test)]
mod tests;
pub mod torch;
