//! How much RAM there is, so that running out is an error and not a visit from the OOM killer.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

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

        let pid = sysinfo::Pid::from_u32(std::process::id());
        let nothing = ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
        let limits = system.process(pid).and_then(|own| own.cgroup_limits());
        if let Some(cgroup) = limits.filter(|cgroup| cgroup.total_memory < total_bytes) {
            // Its "free" counts the page cache, which gives way, as taken. Its RSS leaves out
            // shared memory and locked pages, which do not.
            let charged = cgroup.total_memory.saturating_sub(cgroup.free_memory);
            let taken = (cgroup.rss + shared_memory_bytes()).min(charged) + locked_bytes as u64;
            total_bytes = cgroup.total_memory;
            available_bytes = available_bytes.min(total_bytes.saturating_sub(taken));
        }
        Some(Self { total_bytes, available_bytes })
    }

    /// What is available, less a share for Python and the rest of the machine.
    pub fn room_bytes(&self) -> u64 {
        self.available_bytes.saturating_sub((self.total_bytes / 10).clamp(512 << 20, 8 << 30))
    }
}

/// Where a `DataLoader`'s batches are. A container has its own.
fn shared_memory_bytes() -> u64 {
    rustix::fs::statvfs("/dev/shm")
        .map_or(0, |space| space.f_blocks.saturating_sub(space.f_bfree) * space.f_frsize)
}
