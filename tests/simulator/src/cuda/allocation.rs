//! Plain, managed and pinned allocations.

use crate::machine::{Machine, RESERVED_BYTES};
use crate::memory::Kind;
use crate::pointers::Out;
use crate::status::*;

fn allocate(machine: &mut Machine, kind: Kind, bytes: usize) -> Outcome<usize> {
    let gpu = machine.current()?;
    machine.streams.check_unsafe_call()?;
    if kind == Kind::Device {
        machine.require_room(gpu, bytes)?;
    }
    machine.memory.allocate(kind, gpu, bytes)
}

entry_points! {
    fn cuMemGetInfo_v2(machine, free: Out<usize>, total: Out<usize>) {
        let gpu = machine.current()?;
        free.set(machine.free_bytes(gpu))?;
        total.set(machine.devices[gpu].capacity - RESERVED_BYTES)?;
    }
    fn cuMemAlloc_v2(machine, address: Out<usize>, bytes: usize) {
        address.set(allocate(machine, Kind::Device, bytes)?)?;
    }
    fn cuMemAllocManaged(machine, address: Out<usize>, bytes: usize, _flags: u32) {
        address.set(allocate(machine, Kind::Managed, bytes)?)?;
    }
    fn cuMemHostAlloc(machine, address: Out<usize>, bytes: usize, _flags: u32) {
        address.set(allocate(machine, Kind::Pinned, bytes)?)?;
    }
    fn cuMemHostRegister_v2(machine, address: usize, bytes: usize, _flags: u32) {
        machine.current()?;
        require(machine.memory.registered.insert(address, bytes).is_none(), INVALID_VALUE)?;
    }
    fn cuMemHostUnregister(machine, address: usize) {
        machine.memory.registered.remove(&address).ok_or(INVALID_VALUE)?;
    }
    fn cuMemAdvise(machine, address: usize, bytes: usize, _advice: u32, _device: i32) {
        let found = machine.memory.containing(address, bytes);
        require(found.is_some_and(|memory| memory.kind == Kind::Managed), INVALID_VALUE)?;
    }
    fn cuMemGetAddressRange_v2(machine, start: Out<usize>, bytes: Out<usize>, address: usize) {
        machine.current()?;
        let size = machine.memory.containing(address, 1).ok_or(INVALID_VALUE)?.bytes;
        let mut starts = machine.memory.allocations.range(..=address);
        start.set(*starts.next_back().ok_or(INVALID_VALUE)?.0)?;
        bytes.set(size)?;
    }
    fn cuMemFree_v2(machine, address: usize) {
        machine.finish(None)?;
        let accepts = |kind| matches!(kind, Kind::Device | Kind::Managed | Kind::Pooled(_));
        machine.memory.free(address, accepts)?;
    }
    fn cuMemFreeHost(machine, address: usize) {
        machine.finish(None)?;
        machine.memory.free(address, |kind| kind == Kind::Pinned)?;
    }
}
