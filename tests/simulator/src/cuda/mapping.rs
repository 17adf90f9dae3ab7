//! Virtual memory management.

use crate::machine::{Gpu, Machine};
use crate::memory::{Kind, PAGE_BYTES, Physical};
use crate::pointers::{In, Out};
use crate::status::*;
use crate::streams::new_handle;

const ON_DEVICE: u32 = 1;
const ON_HOST_NODE: u32 = 3;

/// How both `CUmemAllocationProp` and `CUmemPoolProps` begin.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    _allocation_and_handle_types: [u32; 2],
    kind: u32,
    id: i32,
}

impl Location {
    /// The device it names, or `None` for the host.
    pub fn gpu(self, machine: &Machine) -> Outcome<Option<Gpu>> {
        match self.kind {
            ON_DEVICE => machine.gpu(self.id).map(Some),
            ON_HOST_NODE if !machine.old_driver => Ok(None),
            _ => Err(INVALID_VALUE),
        }
    }
}

entry_points! {
    fn cuMemAddressReserve(machine, address: Out<usize>, bytes: usize, _alignment: usize, _hint: usize, _flags: u64) {
        require(bytes.is_multiple_of(PAGE_BYTES), INVALID_VALUE)?;
        let gpu = machine.current()?;
        address.set(machine.memory.allocate(Kind::Reserved, gpu, bytes)?)?;
    }
    fn cuMemAddressFree(machine, address: usize, bytes: usize) {
        require(machine.memory.mapped_within(address, bytes).count() == 0, INVALID_VALUE)?;
        machine.memory.free(address, |kind| kind == Kind::Reserved)?;
    }
    fn cuMemCreate(machine, handle: Out<usize>, bytes: usize, properties: In<Location>, _flags: u64) {
        require(bytes > 0 && bytes.is_multiple_of(PAGE_BYTES), INVALID_VALUE)?;
        let gpu = properties.get()?.gpu(machine)?;
        if let Some(gpu) = gpu {
            machine.require_room(gpu, bytes)?;
        }
        let memory = Physical { gpu, bytes, released: false, mapped_at: None, accessible: false };
        let created = new_handle();
        machine.memory.physical.insert(created, memory);
        handle.set(created)?;
    }
    fn cuMemRelease(machine, handle: usize) {
        machine.memory.physical.get_mut(&handle).ok_or(INVALID_VALUE)?.released = true;
        machine.memory.drop_unreferenced();
    }
    fn cuMemMap(machine, address: usize, bytes: usize, offset: usize, handle: usize, _flags: u64) {
        let range = machine.memory.containing(address, bytes);
        require(range.is_some_and(|range| range.kind == Kind::Reserved), INVALID_VALUE)?;
        let memory = machine.memory.physical.get_mut(&handle).ok_or(INVALID_VALUE)?;
        require(offset == 0 && bytes == memory.bytes, NOT_SUPPORTED)?;
        memory.mapped_at = Some(address);
    }
    fn cuMemSetAccess(machine, address: usize, bytes: usize, _descriptions: usize, _count: usize) {
        for memory in machine.memory.mapped_within(address, bytes) {
            memory.accessible = true;
        }
        require(machine.memory.holds(address, bytes), INVALID_VALUE)?;
    }
    fn cuMemUnmap(machine, address: usize, bytes: usize) {
        let mapped = machine.memory.mapped_within(address, bytes);
        require(mapped.map(|memory| memory.bytes).sum::<usize>() == bytes, INVALID_VALUE)?;
        for memory in machine.memory.mapped_within(address, bytes) {
            (memory.mapped_at, memory.accessible) = (None, false);
        }
        machine.memory.drop_unreferenced();
    }
}
