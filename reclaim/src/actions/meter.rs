//! Measures what an action gave back: by NVML on a GPU, by the process's size on the host.

use bytesize::ByteSize;
use itertools::Itertools;
use pyo3::prelude::*;
use vramreclaim_platform::host::process;
use vramreclaim_platform::host::ram::Ram;

use crate::base::{Amounts, Gpu, MIB, Notes, Place, allocator_libraries, gpu, ram};
use crate::report::Change;
use crate::traits;

/// The driver keeps a page or two of its own, and Python allocates while we measure.
const SLACK_BYTES: u64 = 4 * MIB;

pub struct Reading {
    gpus: Vec<Gpu>,
    ram: Ram,
    resident_bytes: u64,
    /// What the frameworks say they have taken from the driver.
    taken: Amounts,
    /// The part of that which NVML charges to no process, and which may not be in VRAM.
    managed: Amounts,
    pub cached: Vec<(&'static str, Place, u64)>,
}

impl Reading {
    pub fn take(py: Python<'_>, notes: &mut Notes) -> PyResult<Self> {
        let usages = traits::usages(py, notes)?;
        let gpus = gpu::read_in_use(notes);
        let managed = |gpu: &Gpu| allocator_libraries::total_usage(gpu.index).managed_bytes as u64;
        let taken = usages.iter().map(|(_, it)| (it.place, it.live_bytes + it.cached_bytes));
        Ok(Self {
            managed: gpus.iter().map(|gpu| (Place::Gpu(gpu.index), managed(gpu))).collect(),
            gpus,
            ram: ram::now()?,
            resident_bytes: process::resident_bytes(),
            taken: taken.collect(),
            cached: usages.iter().map(|(name, it)| (*name, it.place, it.cached_bytes)).collect(),
        })
    }

    /// The GPUs in use, then the host.
    pub fn places(&self) -> Vec<Place> {
        let counted = self.taken.iter().map(|(place, _)| place).filter(|place| place.is_gpu());
        let gpus = self.gpus.iter().map(|gpu| Place::Gpu(gpu.index));
        gpus.chain(counted).chain([Place::Host]).sorted().dedup().collect()
    }

    /// What this process holds on a GPU beyond what its frameworks count.
    pub fn native_bytes(&self, place: Place) -> Option<u64> {
        Some(self.nvml(place)?.own_bytes?.saturating_sub(self.unmanaged_bytes(place)))
    }

    pub fn predicted(&self, place: Place, freed_bytes: u64) -> Change {
        Change {
            device: place,
            freed_bytes,
            confirmed: false,
            before_bytes: self.used(place),
            after_bytes: None,
            total_bytes: self.total(place),
        }
    }

    /// `host_bytes` is what the plan expected of the host, where no framework keeps a count.
    pub fn change_since(
        &self,
        before: &Self,
        place: Place,
        host_bytes: u64,
        notes: &mut Notes,
    ) -> Change {
        let fall =
            |read: &dyn Fn(&Self) -> Option<u64>| Some(read(before)?.saturating_sub(read(self)?));
        let expected = match place {
            Place::Gpu(_) => {
                before.unmanaged_bytes(place).saturating_sub(self.unmanaged_bytes(place))
            }
            _ => host_bytes,
        };
        let own = if place.is_gpu() {
            fall(&|reading| reading.nvml(place)?.own_bytes)
        } else {
            fall(&|reading| reading.used(place))
        };
        let measured = own.or(fall(&|reading| reading.used(place)));
        let confirmed =
            measured.is_some_and(|measured| measured + SLACK_BYTES + expected / 100 >= expected);
        match measured {
            Some(_) if own.is_none() => notes.add(format!(
                "NVML gives no figure for this process here, so it measured all of {place}"
            )),
            Some(measured) if !confirmed && place.is_gpu() => {
                notes.add(format!(
                    "{place}: the frameworks gave back {}, but NVML saw {}",
                    ByteSize(expected),
                    ByteSize(measured)
                ));
            }
            _ => {}
        }
        let managed = before.managed.at(place).saturating_sub(self.managed.at(place));
        let mut resident = 0;
        if managed > 0
            && let Some((then, now)) = before.nvml(place).zip(self.nvml(place))
        {
            resident = managed.min(now.fall_since(then).saturating_sub(own.unwrap_or(expected)));
            notes.add(format!(
                "{place}: {} of managed memory was freed, of which {} was in VRAM",
                ByteSize(managed),
                ByteSize(resident)
            ));
        }
        Change {
            // Without a figure of our own, a shortfall may be another process growing.
            freed_bytes: (own.map(|own| own + resident))
                .or(measured.filter(|_| confirmed))
                .unwrap_or(expected),
            confirmed,
            after_bytes: self.used(place),
            ..before.predicted(place, 0)
        }
    }

    fn unmanaged_bytes(&self, place: Place) -> u64 {
        self.taken.at(place).saturating_sub(self.managed.at(place))
    }

    fn nvml(&self, place: Place) -> Option<&gpu::Memory> {
        self.gpus.iter().find(|gpu| Place::Gpu(gpu.index) == place)?.memory.as_ref()
    }

    fn used(&self, place: Place) -> Option<u64> {
        if place.is_gpu() {
            self.nvml(place).map(gpu::Memory::used_bytes)
        } else {
            Some(self.resident_bytes)
        }
    }

    fn total(&self, place: Place) -> Option<u64> {
        if place.is_gpu() {
            self.nvml(place).map(|memory| memory.total_bytes)
        } else {
            Some(self.ram.total_bytes)
        }
    }
}
