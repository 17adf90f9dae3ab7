//! The four variants.

use crate::backing::{Backing, Managed, Pinned, Pooled, Spill};
use crate::{Error, Result, driver};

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

    /// Checks that every GPU can run it. Creates no context.
    pub fn check_support(self) -> Result<()> {
        let (attribute, feature) = self.backing().needs();
        for device in 0..driver::device_count()? {
            if !driver::has_attribute(device, attribute)? {
                return Err(Error::Unsupported(feature));
            }
        }
        Ok(())
    }

    pub(crate) fn backing(self) -> &'static dyn Backing {
        match self {
            Self::Spill => &Spill,
            Self::Managed => &Managed,
            Self::Cpu => &Pinned,
            Self::Async => &Pooled,
        }
    }
}
