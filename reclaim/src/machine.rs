//! What the operating system says about RAM and processes.

use std::iter::successors;

use pyo3::PyResult;
use rustix::process::{Resource, getrlimit};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use crate::error::ReclaimError;

pub struct Ram {
    /// The machine's RAM, or the cgroup's limit if that is lower.
    pub total_bytes: u64,
    /// What this process can still take before it is refused or killed.
    pub available_bytes: u64,
    pub resident_bytes: u64,
}

impl Ram {
    /// What a move may take, which leaves a share for Python and the rest of the machine.
    pub fn room_bytes(&self) -> u64 {
        vramreclaim_allocator::host::spare(self.total_bytes, self.available_bytes)
    }
}

pub fn ram() -> PyResult<Ram> {
    let mut system = System::new().map_err(|error| {
        ReclaimError::new_err(format!("could not read the machine's memory: {error}"))
    })?;
    system.refresh_memory();
    let (mut total_bytes, mut available_bytes) = (system.total_memory(), system.available_memory());
    let own = refreshed(&mut system, own_pid(), ProcessRefreshKind::nothing().with_memory());
    if let Some(cgroup) = own.and_then(|process| process.cgroup_limits()) {
        total_bytes = total_bytes.min(cgroup.total_memory);
        // The page cache gives way, so only anonymous memory counts against the limit.
        available_bytes = available_bytes.min(cgroup.total_memory.saturating_sub(cgroup.rss));
    }
    if let (Some(limit), Some(own)) = (getrlimit(Resource::As).current, own) {
        available_bytes = available_bytes.min(limit.saturating_sub(own.virtual_memory()));
    }
    Ok(Ram {
        total_bytes,
        available_bytes,
        resident_bytes: own.map_or(0, |process| process.memory()),
    })
}

/// This process's resident size and, where the kernel keeps it, the most that it has been.
/// It is read after every cell; sysinfo has no peak.
pub fn resident_and_peak_bytes() -> Option<(u64, Option<u64>)> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let bytes = |field: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(field))?;
        Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    };
    Some((bytes("VmRSS:")?, bytes("VmHWM:")))
}

pub fn command_line(pid: u32) -> Option<String> {
    let mut system = System::new().ok()?;
    let wanted = ProcessRefreshKind::nothing().with_cmd(UpdateKind::Always);
    let words = refreshed(&mut system, Pid::from_u32(pid), wanted)?.cmd().join(" ".as_ref());
    Some(words.to_string_lossy().into_owned())
}

pub fn descends_from_us(pid: u32) -> bool {
    let Ok(mut system) = System::new() else { return false };
    let parent = |&pid: &Pid| refreshed(&mut system, pid, ProcessRefreshKind::nothing())?.parent();
    successors(Some(Pid::from_u32(pid)), parent).skip(1).any(|ancestor| ancestor == own_pid())
}

fn own_pid() -> Pid {
    Pid::from_u32(std::process::id())
}

fn refreshed(
    system: &mut System,
    pid: Pid,
    wanted: ProcessRefreshKind,
) -> Option<&sysinfo::Process> {
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        wanted.without_tasks(),
    );
    system.process(pid)
}
