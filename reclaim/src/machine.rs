//! What the operating system says about RAM and processes.

use std::fs::File;
use std::iter::successors;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError};

use pyo3::PyResult;
use rustix::process::{Resource, getrlimit};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};
pub use vramreclaim_platform::host::ram::Ram;

use crate::error::ReclaimError;

/// Also heeds `ulimit -v`.
pub fn ram() -> PyResult<Ram> {
    let mut ram = Ram::now(crate::allocators::pinned_bytes())
        .ok_or_else(|| ReclaimError::new_err("could not read the machine's memory: mount /proc"))?;
    if let Some(limit) = getrlimit(Resource::As).current {
        let mapped_bytes = Size::now().map_or(0, |size| size.mapped_bytes);
        ram.available_bytes = ram.available_bytes.min(limit.saturating_sub(mapped_bytes));
    }
    Ok(ram)
}

/// How large this process is.
pub struct Size {
    pub resident_bytes: u64,
    /// The most that has been resident, where the kernel keeps that. sysinfo has no such figure.
    pub peak_bytes: Option<u64>,
    mapped_bytes: u64,
}

impl Size {
    pub fn now() -> Option<Self> {
        let mut buffer = [0; 8192];
        let length = status_file()?.read_at(&mut buffer, 0).ok()?;
        let status = String::from_utf8_lossy(&buffer[..length]);
        let bytes = |field: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(field))?;
            Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
        };
        Some(Self {
            resident_bytes: bytes("VmRSS:")?,
            peak_bytes: bytes("VmHWM:"),
            mapped_bytes: bytes("VmSize:")?,
        })
    }
}

/// It is read after every cell, and opening it costs as much as reading it. A forked child opens
/// its own.
fn status_file() -> Option<&'static File> {
    static OPENED: Mutex<Option<(u32, &'static File)>> = Mutex::new(None);
    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    if opened.is_none_or(|(pid, _)| pid != std::process::id()) {
        let file = File::open("/proc/self/status").ok()?;
        *opened = Some((std::process::id(), Box::leak(Box::new(file))));
    }
    opened.map(|(_, file)| file)
}

pub fn resident_bytes() -> u64 {
    Size::now().map_or(0, |size| size.resident_bytes)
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
    successors(Some(Pid::from_u32(pid)), parent)
        .skip(1)
        .any(|ancestor| ancestor.as_u32() == std::process::id())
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
