//! Host memory that a GPU can use like its own.

use vramreclaim_allocator::{Result, ledger};

/// It is subject to the same cap as the variants' host memory. Only the device may touch it.
pub struct MappedHostMemory {
    address: usize,
}

impl MappedHostMemory {
    /// Takes `len` bytes, rounded up to 2 MiB, for the device with this CUDA index.
    pub fn new(device: u32, len: usize) -> Result<Self> {
        ledger::allocate_on_host(device, len).map(|address| Self { address })
    }

    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for MappedHostMemory {
    /// Waits for the device first. If that fails, the next `free_all()` tries again.
    fn drop(&mut self) {
        ledger::free(self.address).ok();
    }
}
