//! This process, and others.

use std::fs::File;
use std::iter::successors;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use procfs::process::Process;
use rustix::process::{Resource, getrlimit};

use super::field;

/// How large this process is.
pub struct Size {
    pub resident_bytes: u64,
    /// The most that has been resident, where the kernel keeps that.
    pub peak_bytes: Option<u64>,
    mapped_bytes: u64,
}

impl Size {
    /// It is read after every cell. Opening the file costs as much as reading it, so that is kept,
    /// and a forked child opens its own.
    pub fn now() -> Option<Self> {
        static OPENED: Mutex<Option<(u32, File)>> = Mutex::new(None);
        let (mut opened, pid, mut buffer) = (OPENED.lock(), std::process::id(), [0; 8192]);
        if opened.as_ref().is_none_or(|(opener, _)| *opener != pid) {
            *opened = Some((pid, File::open("/proc/self/status").ok()?));
        }
        let length = opened.as_ref()?.1.read_at(&mut buffer, 0).ok()?;
        let status = String::from_utf8_lossy(&buffer[..length]);
        let bytes = |key| field(&status, key).map(|kib| kib * 1024);
        Some(Self {
            resident_bytes: bytes("VmRSS:")?,
            peak_bytes: bytes("VmHWM:"),
            mapped_bytes: bytes("VmSize:")?,
        })
    }
}

pub fn resident_bytes() -> u64 {
    Size::now().map_or(0, |size| size.resident_bytes)
}

/// How much more may be mapped, if `ulimit -v` sets a limit.
pub fn address_space_left() -> Option<u64> {
    let limit = getrlimit(Resource::As).current?;
    Some(limit.saturating_sub(Size::now().map_or(0, |size| size.mapped_bytes)))
}

pub fn command_line(pid: u32) -> Option<String> {
    Some(Process::new(pid as i32).ok()?.cmdline().ok()?.join(" "))
}

pub fn descends_from_us(pid: u32) -> bool {
    let parent = |&pid: &i32| Some(Process::new(pid).ok()?.stat().ok()?.ppid);
    successors(Some(pid as i32), parent).skip(1).any(|pid| pid as u32 == std::process::id())
}
