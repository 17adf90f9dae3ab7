//! NVML, the independent witness of what each GPU holds.

use nvml_wrapper::enum_wrappers::device::GpuVirtualizationMode;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use parking_lot::Mutex;

pub struct Process {
    pub pid: u32,
    pub bytes: Option<u64>,
}

pub struct Memory {
    pub name: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// What the driver keeps for itself, or 0 if it is too old to say.
    pub reserved_bytes: u64,
    /// What this process holds, but for managed memory. Inside a container NVML may not say.
    pub own_bytes: Option<u64>,
    pub others: Vec<Process>,
    /// In a container the PIDs may be the host's, and mean nothing here.
    pub pids_are_ours: bool,
}

impl Memory {
    /// From `free`, because drivers disagree on whether `used` includes their own reserve.
    pub fn used_bytes(&self) -> u64 {
        self.total_bytes - self.free_bytes
    }

    /// What is in use, and neither the driver's nor charged to a process.
    pub fn uncharged_bytes(&self) -> u64 {
        let charged = self.others.iter().map(|process| process.bytes).chain([self.own_bytes]);
        self.used_bytes().saturating_sub(self.reserved_bytes + charged.flatten().sum::<u64>())
    }

    /// How much the GPU's use has fallen, leaving out what other processes took or gave back.
    pub fn fall_since(&self, before: &Self) -> u64 {
        let (mut then, mut now) = (before.used_bytes(), self.used_bytes());
        for earlier in &before.others {
            let later = self.others.iter().find(|process| process.pid == earlier.pid);
            then = then.saturating_sub(earlier.bytes.unwrap_or(0));
            now = now.saturating_sub(later.and_then(|process| process.bytes).unwrap_or(0));
        }
        then.saturating_sub(now)
    }
}

/// Starting NVML takes tens of milliseconds, so it is kept; a forked child starts its own.
fn library() -> Result<&'static Nvml, NvmlError> {
    static STARTED: Mutex<Option<(u32, &'static Nvml)>> = Mutex::new(None);
    let mut started = STARTED.lock();
    match *started {
        Some((pid, nvml)) if pid == std::process::id() => Ok(nvml),
        _ => Ok(started.insert((std::process::id(), Box::leak(Box::new(Nvml::init()?)))).1),
    }
}

/// The GPUs that CUDA will show once it starts, in its order.
pub fn visible_uuids() -> Result<Vec<String>, NvmlError> {
    let nvml = library()?;
    let all: Vec<String> = (0..nvml.device_count()?)
        .map(|index| nvml.device_by_index(index)?.uuid())
        .collect::<Result<_, _>>()?;
    let Ok(wanted) = std::env::var("CUDA_VISIBLE_DEVICES") else { return Ok(all) };
    // CUDA stops at the first entry that names no device.
    let find = |entry: &str| match entry.parse::<usize>() {
        Ok(index) => all.get(index).cloned(),
        Err(_) => all.iter().find(|uuid| !entry.is_empty() && uuid.starts_with(entry)).cloned(),
    };
    Ok(wanted.split(',').map(str::trim).map_while(find).collect())
}

/// Whether a visible GPU may have no stream-ordered pools: one before Pascal, or a vGPU, which has
/// them only if its host allows unified memory. Asking the driver itself would start CUDA.
pub fn lacks_pools() -> bool {
    let lacks = |uuid: String| {
        let device = library()?.device_by_uuid(uuid)?;
        Ok::<_, NvmlError>(
            device.cuda_compute_capability().is_ok_and(|capability| capability.major < 6)
                || device.virtualization_mode()? == GpuVirtualizationMode::Vgpu,
        )
    };
    visible_uuids().into_iter().flatten().any(|uuid| lacks(uuid).unwrap_or(false))
}

pub fn memory(uuid: &str, in_use: bool) -> Result<Memory, NvmlError> {
    let device = library()?.device_by_uuid(uuid)?;
    let ((total_bytes, free_bytes), reserved_bytes) = match device.memory_info() {
        Ok(info) => ((info.total, info.free), info.reserved),
        Err(_) => (total_and_free_on_old_drivers(&device)?, 0),
    };
    let processes =
        device.running_compute_processes().unwrap_or_default().into_iter().map(|process| Process {
            pid: process.pid,
            bytes: match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => Some(bytes),
                UsedGpuMemory::Unavailable => None,
            },
        });
    let mut others: Vec<Process> = processes.collect();
    let listed = others.iter().position(|process| process.pid == std::process::id());
    // If we have a context and there is one process, it is us, under whatever PID.
    let own = listed.or((in_use && others.len() == 1).then_some(0)).map(|at| others.remove(at));
    Ok(Memory {
        name: device.name().unwrap_or_default(),
        total_bytes,
        free_bytes,
        reserved_bytes,
        own_bytes: own.and_then(|own| own.bytes),
        pids_are_ours: listed.is_some() || !in_use,
        others,
    })
}

/// nvml-wrapper makes only the v2 query, which drivers before 510 lack.
#[allow(unsafe_code)]
fn total_and_free_on_old_drivers(device: &Device<'_>) -> Result<(u64, u64), NvmlError> {
    let query = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    // SAFETY: the handle is valid while `device` is, and the struct is plain integers.
    unsafe {
        let mut info = std::mem::zeroed();
        nvml_try(query(device.handle(), &mut info))?;
        Ok((info.total, info.free))
    }
}
