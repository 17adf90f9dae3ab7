//! NVML. Signatures and result codes follow `nvml.h`.

use std::ffi::c_char;

use crate::machine::{
    DEVICE_COUNT, DEVICE_NAME, Gpu, Machine, ProcessView, RESERVED_BYTES, uuid_text,
};
use crate::pointers::{In, Out};
use crate::status::{Code, Outcome, require};

const INVALID_ARGUMENT: Code = 2;
const NOT_FOUND: Code = 6;
const INSUFFICIENT_SIZE: Code = 7;
const FUNCTION_NOT_FOUND: Code = 13;
pub const FIRST_HANDLE: usize = 0x3000;
/// Above the largest PID that Linux gives out.
const HOST_PID_OFFSET: u32 = 1 << 22;
const VIRTUALIZATION_VGPU: u32 = 2;
const MEMORY_V2: usize = 40 | 2 << 24;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Process {
    pid: u32,
    bytes: usize,
    instance_ids: [u32; 2],
}

fn gpu_of(handle: usize) -> Outcome<Gpu> {
    let gpu = handle.wrapping_sub(FIRST_HANDLE);
    require(gpu < DEVICE_COUNT, INVALID_ARGUMENT).map(|()| gpu)
}

fn write_text(text: &str, to: Out<u8>, room: u32) -> Outcome {
    require(text.len() < room as usize, INSUFFICIENT_SIZE)?;
    to.set_all(format!("{text}\0").as_bytes())
}

fn processes(machine: &Machine, gpu: Gpu) -> Vec<Process> {
    let device = &machine.devices[gpu];
    let own = (std::process::id(), machine.own_bytes(gpu));
    let own = device.context_active.then_some(own);
    let shown = |&(pid, bytes)| match machine.process_view {
        ProcessView::Full => Some((pid, bytes)),
        ProcessView::Empty => None,
        ProcessView::WithoutSizes => Some((pid, usize::MAX)),
        ProcessView::HostPids => Some((pid + HOST_PID_OFFSET, bytes)),
    };
    let all = own.iter().chain(&device.processes).filter_map(shown);
    all.map(|(pid, bytes)| Process { pid, bytes, instance_ids: [u32::MAX; 2] }).collect()
}

entry_points! {
    fn nvmlInit_v2(_machine) {}
    fn nvmlInitWithFlags(_machine, _flags: u32) {}
    fn nvmlShutdown(_machine) {}
    fn nvmlSystemGetDriverVersion(machine, version: Out<u8>, room: u32) {
        write_text(if machine.old_driver { "470.57.02" } else { "580.65.06" }, version, room)?;
    }
    fn nvmlDeviceGetCount_v2(_machine, count: Out<u32>) {
        count.set(DEVICE_COUNT as u32)?;
    }
    fn nvmlDeviceGetHandleByIndex_v2(_machine, index: u32, device: Out<usize>) {
        device.set(FIRST_HANDLE + gpu_of(FIRST_HANDLE + index as usize)?)?;
    }
    fn nvmlDeviceGetHandleByUUID(_machine, uuid: In<c_char>, device: Out<usize>) {
        let gpu = (0..DEVICE_COUNT).find(|&gpu| uuid_text(gpu) == uuid.text());
        device.set(FIRST_HANDLE + gpu.ok_or(NOT_FOUND)?)?;
    }
    fn nvmlDeviceGetIndex(_machine, device: usize, index: Out<u32>) {
        index.set(gpu_of(device)? as u32)?;
    }
    fn nvmlDeviceGetUUID(_machine, device: usize, uuid: Out<u8>, room: u32) {
        write_text(&uuid_text(gpu_of(device)?), uuid, room)?;
    }
    fn nvmlDeviceGetName(_machine, device: usize, name: Out<u8>, room: u32) {
        gpu_of(device)?;
        write_text(DEVICE_NAME, name, room)?;
    }
    fn nvmlDeviceGetVirtualizationMode(machine, _device: usize, mode: Out<u32>) {
        mode.set(if machine.is_vgpu { VIRTUALIZATION_VGPU } else { 0 })?;
    }
    fn nvmlDeviceGetMemoryInfo(machine, device: usize, memory: Out<[usize; 3]>) {
        let gpu = gpu_of(device)?;
        let used = RESERVED_BYTES + machine.used_bytes(gpu);
        memory.set([machine.devices[gpu].capacity, machine.free_bytes(gpu), used])?;
    }
    fn nvmlDeviceGetMemoryInfo_v2(machine, device: usize, memory: Out<[usize; 5]>) {
        require(!machine.old_driver, FUNCTION_NOT_FOUND)?;
        let gpu = gpu_of(device)?;
        let (free, used) = (machine.free_bytes(gpu), machine.used_bytes(gpu));
        memory.set([MEMORY_V2, machine.devices[gpu].capacity, RESERVED_BYTES, free, used])?;
    }
    fn nvmlDeviceGetComputeRunningProcesses_v3(machine, device: usize, count: Out<u32>, list: Out<Process>) {
        let found = processes(machine, gpu_of(device)?);
        let room = count.replace(found.len() as u32)?;
        require(found.len() <= room as usize, INSUFFICIENT_SIZE)?;
        if !found.is_empty() {
            list.set_all(&found)?;
        }
    }
}
