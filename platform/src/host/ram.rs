//! How much RAM there is, so that running out is an error and not a visit from the OOM killer.

use sysinfo::{MemoryRefreshKind, System};

use super::cgroup::Cgroup;

#[derive(Clone, Copy)]
pub struct Ram {
    /// The machine's RAM, or the cgroup's limit if that is lower.
    pub total_bytes: u64,
    /// What this process can still take before it is killed.
    pub available_bytes: u64,
}

impl Ram {
    /// `locked_bytes` is what this process has pinned for a GPU.
    pub fn now(locked_bytes: usize) -> Option<Self> {
        let mut system = System::new().ok()?;
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let (mut total_bytes, mut available_bytes) =
            (system.total_memory(), system.available_memory());

        for limit in Cgroup::of_this_process().map_or(Vec::new(), |own| own.limits(total_bytes)) {
            total_bytes = total_bytes.min(limit.bytes);
            available_bytes = available_bytes.min(limit.room_bytes(locked_bytes as u64));
        }
        Some(Self { total_bytes, available_bytes })
    }

    /// What is available, less a share for Python and the rest of the machine.
    pub fn room_bytes(&self) -> u64 {
        self.available_bytes.saturating_sub((self.total_bytes / 10).clamp(512 << 20, 8 << 30))
    }
}
