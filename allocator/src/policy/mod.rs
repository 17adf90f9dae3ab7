//! Policies, each a wrapper over upstream backings, and the stack of them that each variant is.

mod evict;
mod fallback;
mod limits;
mod managed_budget;
mod spill;

use evict::Evict;
pub use evict::{EVICTOR, Shortage, vram_room};
use fallback::{IfPeerAccess, OrHost};
use limits::{HostBudget, VramLimit};
use managed_budget::ManagedBudget;
use spill::Spill;
use vramreclaim_platform::cuda::device;

use crate::backing::{Backing, Managed, Mapped, Paged, Pinned, Pooled, Segment, Vram};
use crate::request::SegmentRequest;
use crate::{Error, Result, Variant};

/// Host memory that a device uses like its own.
pub const HOST: &dyn Backing = &IfPeerAccess {
    then: OrHost { first: HostBudget(Mapped), host: HostBudget(Pinned) },
    otherwise: HostBudget(Pinned),
};

pub const PAGED: &dyn Backing = &Evict(Paged);

impl Variant {
    pub(crate) fn stack(self) -> &'static dyn Backing {
        match self {
            Self::Spill => &Spill { vram: Vram, host: HOST },
            Self::Managed => &ManagedBudget(Managed),
            Self::Cpu => &HostBudget(Pinned),
            Self::Async => &VramLimit(IfPeerAccess { then: Pooled, otherwise: Vram }),
        }
    }

    /// Checks that every GPU can run it. Creates no context.
    pub fn check_support(self) -> Result<()> {
        for device in device::capabilities()? {
            let (is_supported, feature) = match self {
                Self::Spill | Self::Cpu => (device.unified_addressing, "unified addressing"),
                Self::Managed => (device.managed_paging, "paging of managed memory"),
                Self::Async => (device.memory_pools, "stream-ordered memory pools"),
            };
            if !is_supported {
                return Err(Error::Unsupported(feature));
            }
        }
        Ok(())
    }
}
