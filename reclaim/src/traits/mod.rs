//! What a framework implements for the actions.

mod mover;
mod pool;
mod startup;

pub use mover::{Contents, Mover, ReleaseRequest, Releaser, Selected, Taken};
pub use pool::{Gauge, Overhead, Usage, usages};
pub use startup::{GrowthSettings, Setting, non_returning};
