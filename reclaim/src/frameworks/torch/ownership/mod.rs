//! Which tensors belong to a target, for a move and for a release.

pub mod for_move;
pub mod for_release;
pub mod keepers;
pub mod models;
