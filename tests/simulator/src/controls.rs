//! What a test can change and count. `tests/simulated.py` documents each.

use std::ffi::c_char;

use crate::machine::{Failure, Gpu, ProcessView};
use crate::pointers::{In, Out};
use crate::status::INVALID_VALUE;

entry_points! {
    fn simSetCapacity(machine, gpu: Gpu, bytes: usize) {
        machine.devices[gpu].capacity = bytes;
    }
    fn simFail(machine, function: In<c_char>, code: u32, calls_to_spare: usize, calls_to_fail: usize) {
        machine.failures.insert(function.text(), Failure { code, calls_to_spare, calls_to_fail });
    }
    fn simSetStickyError(machine, gpu: Gpu, code: u32) {
        machine.devices[gpu].sticky_error = Some(code);
    }
    fn simSetProcess(machine, gpu: Gpu, pid: u32, bytes: usize) {
        let processes = &mut machine.devices[gpu].processes;
        processes.retain(|&(other, _)| other != pid);
        processes.extend((bytes > 0).then_some((pid, bytes)));
    }
    fn simSetProcessView(machine, view: In<c_char>) {
        machine.process_view = match view.text().as_str() {
            "full" => ProcessView::Full,
            "empty" => ProcessView::Empty,
            "no sizes" => ProcessView::WithoutSizes,
            "host pids" => ProcessView::HostPids,
            _ => return Err(INVALID_VALUE),
        };
    }
    fn simUseOldDriver(machine) {
        machine.old_driver = true;
    }
    fn simUseVgpu(machine) {
        machine.is_vgpu = true;
    }
    fn simDenyPeerAccess(machine) {
        machine.lacks_peer_access = true;
    }
    fn simPageIn(machine, gpu: Gpu, bytes: usize) {
        machine.devices[gpu].paged_in_bytes = bytes;
    }
    fn simCalls(machine, text: Out<u8>, room: usize) {
        let lines = machine.calls.iter().map(|(name, count)| format!("{name} {count}\n"));
        text.set_all(&lines.flat_map(String::into_bytes).take(room).collect::<Vec<_>>())?;
    }
    fn simContexts(machine, count: Out<usize>) {
        count.set(machine.devices.iter().filter(|device| device.context_active).count())?;
    }
    fn simAllocations(machine, count: Out<usize>) {
        count.set(machine.memory.allocations.len() + machine.memory.physical.len())?;
    }
    fn simVramBytes(machine, bytes: Out<usize>, gpu: Gpu) {
        bytes.set(machine.memory.vram_bytes(gpu))?;
    }
    fn simFreeBytes(machine, bytes: Out<usize>, gpu: Gpu) {
        bytes.set(machine.free_bytes(gpu))?;
    }
    fn simHostBytes(machine, bytes: Out<usize>) {
        bytes.set(machine.memory.host_bytes())?;
    }
}
