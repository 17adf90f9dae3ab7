//! One chunk of a segment: fixed addresses, and the memory that is behind them now.

use std::mem;
use std::sync::Arc;

use vramreclaim_platform::cuda::Context;
use vramreclaim_platform::cuda::memory::Location;
use vramreclaim_platform::cuda::vmm::{AddressRange, Mapping, PhysicalMemory};

use super::host_pool::HostChunk;
use super::{Page, Side};
use crate::Result;

pub enum Memory {
    Vram(PhysicalMemory),
    Host(HostChunk),
}

impl Memory {
    pub fn vram(context: &Context, bytes: usize) -> Result<Self> {
        Ok(Self::Vram(PhysicalMemory::new(context, Location::Device, bytes)?))
    }

    pub fn physical(&self) -> &PhysicalMemory {
        match self {
            Self::Vram(memory) | Self::Host(HostChunk { memory, .. }) => memory,
        }
    }
}

pub struct Chunk {
    pub page: Page,
    range: Arc<AddressRange>,
    /// `None` only after the driver has refused to map both the new memory and the old.
    mapping: Option<Mapping>,
    memory: Memory,
}

impl Chunk {
    pub fn new(
        context: &Context,
        range: &Arc<AddressRange>,
        page: Page,
        memory: Memory,
    ) -> Result<Self> {
        let mut this = Self { page, range: Arc::clone(range), mapping: None, memory };
        this.ensure_mapped(context)?;
        Ok(this)
    }

    pub fn is_mapped(&self) -> bool {
        self.mapping.is_some()
    }

    pub fn ensure_mapped(&mut self, context: &Context) -> Result<&Mapping> {
        let mapping = match self.mapping.take() {
            Some(mapping) => mapping,
            None => {
                let offset = self.page.address - self.range.start;
                Mapping::new(context, &self.range, offset, self.memory.physical())?
            }
        };
        Ok(self.mapping.insert(mapping))
    }

    /// Puts `other` behind the addresses, and leaves the old memory in its place. After a failure
    /// each is where it was.
    pub fn swap(&mut self, context: &Context, other: &mut Memory, side: Side) -> Result<()> {
        self.mapping.as_mut().map(Mapping::unmap).transpose()?;
        self.mapping = None;
        mem::swap(&mut self.memory, other);
        if let Err(error) = self.ensure_mapped(context).map(drop) {
            mem::swap(&mut self.memory, other);
            return self.ensure_mapped(context).and(Err(error));
        }
        self.page.side = side;
        Ok(())
    }

    pub fn into_memory(self) -> Memory {
        self.memory
    }
}
