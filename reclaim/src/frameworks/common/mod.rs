//! What the `Framework` trait speaks in. Files one folder up are all frameworks.

pub mod changes;
pub mod constants;
pub mod counts;
pub mod errors;
pub mod growth;
pub mod notes;
