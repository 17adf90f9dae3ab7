//! The GPUs, as the driver and NVML see them. Both are loaded at run time, and neither is needed.

pub mod default_pool;
pub mod driver;
mod nvml;
pub mod reset;

use crate::frameworks::Notes;
pub use nvml::{Memory, lacks_pools, visible_uuids};

/// One GPU at one moment.
pub struct Gpu {
    /// By CUDA's numbering.
    pub index: u32,
    /// Whether this process has a context on it.
    pub in_use: bool,
    /// `None` if NVML could not be read.
    pub memory: Option<Memory>,
}

/// Reads every GPU that this process can see, without starting CUDA.
pub fn read_all(notes: &mut Notes) -> Vec<Gpu> {
    let Some(devices) = driver::devices() else {
        let visible = nvml::visible_uuids().unwrap_or_default();
        return visible
            .iter()
            .zip(0..)
            .map(|(uuid, index)| read(index, uuid, false, notes))
            .collect();
    };
    devices
        .into_iter()
        .map(|device| read(device.index, &device.uuid, device.has_context, notes))
        .collect()
}

/// Reads the GPUs on which this process has a context, or has closed one. With none, NVML is not
/// even loaded.
pub fn read_in_use(notes: &mut Notes) -> Vec<Gpu> {
    let devices = driver::devices().into_iter().flatten();
    devices
        .filter(|device| device.has_context || reset::was_destroyed(device.index))
        .map(|device| read(device.index, &device.uuid, device.has_context, notes))
        .collect()
}

fn read(index: u32, uuid: &str, in_use: bool, notes: &mut Notes) -> Gpu {
    let mut memory = nvml::memory(uuid, in_use)
        .inspect_err(|error| notes.add(format!("NVML could not read GPU {index}: {error}")));
    if !in_use && let Ok(memory) = &mut memory {
        memory.own_bytes = memory.own_bytes.or(reset::surviving_bytes(index));
    }
    Gpu { index, in_use, memory: memory.ok() }
}
