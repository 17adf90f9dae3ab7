//! Stream-ordered pools.

use super::mapping::Location;
use crate::machine::{Gpu, Machine};
use crate::memory::{Kind, Pool};
use crate::pointers::{In, Out};
use crate::status::*;
use crate::streams::new_handle;

const FIRST_DEFAULT_POOL: usize = 0x2000;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const USED_NOW: u32 = 7;

fn open(machine: &mut Machine, handle: usize, gpu: Gpu) -> usize {
    let empty = Pool { gpu, ..Pool::default() };
    machine.memory.pools.entry(handle).or_insert(empty);
    handle
}

fn default_pool(machine: &mut Machine, gpu: Gpu) -> usize {
    open(machine, FIRST_DEFAULT_POOL + gpu, gpu)
}

fn allocate(machine: &mut Machine, handle: usize, bytes: usize) -> Outcome<usize> {
    machine.current()?;
    let pool = machine.memory.pool(handle)?;
    let (gpu, spare) = (pool.gpu, pool.reserved_bytes - pool.used_bytes);
    let growth = bytes.saturating_sub(spare);
    machine.require_room(gpu, growth)?;
    let address = machine.memory.allocate(Kind::Pooled(handle), gpu, bytes)?;
    let pool = machine.memory.pool(handle)?;
    pool.used_bytes += bytes;
    pool.reserved_bytes += growth;
    Ok(address)
}

entry_points! {
    fn cuDeviceGetDefaultMemPool(machine, pool: Out<usize>, device: i32) {
        pool.set(default_pool(machine, machine.gpu(device)?))?;
    }
    fn cuMemPoolCreate(machine, pool: Out<usize>, properties: In<Location>) {
        let gpu = properties.get()?.gpu(machine)?.ok_or(INVALID_VALUE)?;
        pool.set(open(machine, new_handle(), gpu))?;
    }
    fn cuMemPoolDestroy(machine, pool: usize) {
        machine.memory.pools.remove(&pool).ok_or(INVALID_VALUE)?;
    }
    fn cuMemPoolSetAccess(machine, pool: usize, _descriptions: usize, _count: usize) {
        machine.memory.pool(pool)?;
    }
    fn cuMemPoolTrimTo(machine, pool: usize, bytes: usize) {
        machine.memory.pool(pool)?.trim_to(bytes);
    }
    fn cuMemPoolGetAttribute(machine, pool: usize, attribute: u32, value: Out<usize>) {
        let pool = machine.memory.pool(pool)?;
        value.set(match attribute {
            RELEASE_THRESHOLD => pool.release_threshold,
            RESERVED_NOW => pool.reserved_bytes,
            USED_NOW => pool.used_bytes,
            _ => return Err(INVALID_VALUE),
        })?;
    }
    fn cuMemPoolSetAttribute(machine, pool: usize, attribute: u32, value: In<usize>) {
        require(attribute == RELEASE_THRESHOLD, INVALID_VALUE)?;
        machine.memory.pool(pool)?.release_threshold = value.get()?;
    }
    fn cuMemAllocAsync(machine, address: Out<usize>, bytes: usize, _stream: usize) {
        let pool = default_pool(machine, machine.current()?);
        address.set(allocate(machine, pool, bytes)?)?;
    }
    fn cuMemAllocFromPoolAsync(machine, address: Out<usize>, bytes: usize, pool: usize, _stream: usize) {
        address.set(allocate(machine, pool, bytes)?)?;
    }
    fn cuMemFreeAsync(machine, address: usize, stream: usize) {
        machine.finish(Some(stream))?;
        machine.memory.free(address, |kind| matches!(kind, Kind::Pooled(_)))?;
    }
}
