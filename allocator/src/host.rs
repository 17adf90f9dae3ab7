//! The cap on host memory, which makes running out an error and not a visit from the OOM killer.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

/// How many more bytes may be locked in RAM, when `locked_bytes` already are.
pub fn room(locked_bytes: usize) -> usize {
    let Ok(mut system) = System::new() else {
        return 0;
    };
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let machine = spare(system.total_memory(), system.available_memory());

    let pid = sysinfo::Pid::from_u32(std::process::id());
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
    let limits = system.process(pid).and_then(|own| own.cgroup_limits());
    // A cgroup's own "free" counts the page cache as taken, and its RSS leaves locked pages out.
    let cgroup = limits.map_or(u64::MAX, |limits| {
        let taken = limits.rss + locked_bytes as u64;
        spare(limits.total_memory, limits.total_memory.saturating_sub(taken))
    });
    machine.min(cgroup) as usize
}

/// What is available, less a share for Python and the rest of the machine.
pub fn spare(total: u64, available: u64) -> u64 {
    available.saturating_sub((total / 10).clamp(512 << 20, 8 << 30))
}
