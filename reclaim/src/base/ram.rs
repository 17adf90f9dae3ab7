//! The RAM that this process can still take.

use pyo3::PyResult;
use vramreclaim_platform::host::process;
use vramreclaim_platform::host::ram::Ram;

use super::ReclaimError;
use super::allocator_libraries::pinned_bytes;

/// Also heeds `ulimit -v`.
pub fn now() -> PyResult<Ram> {
    let mut ram = Ram::now(pinned_bytes())
        .ok_or_else(|| ReclaimError::new_err("could not read the machine's memory: mount /proc"))?;
    ram.available_bytes =
        ram.available_bytes.min(process::address_space_left().unwrap_or(u64::MAX));
    Ok(ram)
}
