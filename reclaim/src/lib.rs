//! The native module behind `reclaim`.
