//! The list of variants. `reclaim/build.rs` includes this file, so it imports nothing.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    Spill,
    Managed,
    Cpu,
    Async,
}

impl Variant {
    pub const ALL: [Self; 4] = [Self::Spill, Self::Managed, Self::Cpu, Self::Async];

    /// Its name for users, and its cargo feature.
    pub fn name(self) -> &'static str {
        match self {
            Self::Spill => "spill",
            Self::Managed => "managed",
            Self::Cpu => "cpu",
            Self::Async => "async",
        }
    }
}
