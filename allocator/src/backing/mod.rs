//! Where a segment's bytes come from: one trait, and a file for each variant.

mod managed;
mod pinned;
mod pooled;
mod spill;

use cudarc::driver::sys::CUdevice_attribute;

pub use managed::Managed;
pub use pinned::Pinned;
pub use pooled::Pooled;
pub use spill::{Spill, take_with_host_memory};

use crate::driver::{Context, DriverResources};
use crate::ledger::{Request, Usage};
use crate::{Error, Result};
use vramreclaim_platform::host::ram::Ram;

/// A request, with what a backing needs to know to decide on it.
pub struct SegmentRequest<'a> {
    pub request: Request,
    pub context: &'a Context,
    pub held_on_device: Usage,
    pub held_in_all: Usage,
    /// The ledger's total for any device.
    pub held_on: &'a dyn Fn(i32) -> Usage,
}

/// A new segment's address, and where its bytes are.
pub type Placed = (usize, Usage);

pub trait Backing: Sync {
    /// The capability it depends on, and that capability's name for users.
    fn needs(&self) -> (CUdevice_attribute, &'static str);

    /// Takes memory, noting each step in `resources`, which the caller releases on failure too.
    fn take(&self, order: &SegmentRequest, resources: &mut DriverResources) -> Result<Placed>;
}

impl SegmentRequest<'_> {
    /// How much more VRAM the user's limit allows.
    fn vram_allowance(&self) -> usize {
        let held = self.held_on_device;
        let counted = held.vram_bytes + held.managed_bytes + self.request.vram_held_elsewhere;
        let limit = self.request.vram_limit;
        limit.map_or(usize::MAX, |limit| limit.saturating_sub(counted))
    }

    fn host_room(&self) -> usize {
        Ram::now(self.held_in_all.host_bytes).map_or(0, |ram| ram.room_bytes() as usize)
    }
}

fn require_room(bytes: usize, room: usize) -> Result<()> {
    (bytes <= room).then_some(()).ok_or(Error::HostFull { room })
}
