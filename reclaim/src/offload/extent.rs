//! Memory of ours that a framework's buffer takes for its own, and frees through [`free`].

use std::collections::BTreeMap;
use std::sync::Arc;

use memmap2::MmapMut;
use parking_lot::Mutex;
use pyo3::PyResult;
use rustix::param::page_size;
use vramreclaim_platform::host::pages;

use super::mapped_host::MappedHostMemory;
use super::packing::PackedLayout;
use super::{DiskStore, Files, OffloadedBytes};
use crate::base::{Offload, to_python};

/// What torch's CUDA allocator gives, and kernels may count on.
pub const ALIGNMENT: usize = 512;

enum Bin {
    File(MmapMut),
    Mapped(MappedHostMemory),
}

/// One buffer's part of a file or a segment, which goes with the last of its parts.
pub struct Extent {
    pub address: usize,
    pub bytes: usize,
    bin: Arc<Bin>,
    _counted: OffloadedBytes,
}

/// By address.
static ADOPTED: Mutex<BTreeMap<usize, Extent>> = Mutex::new(BTreeMap::new());

impl Extent {
    /// Their bytes are those that will be written to the files.
    pub fn on_disk(disk: &DiskStore, sizes: &[usize]) -> PyResult<(Vec<Self>, Files)> {
        let files = disk.files(sizes, ALIGNMENT)?;
        let bins = files.iter().map(|file| Ok(Bin::File(pages::map_privately(file)?)));
        Ok((Self::divide(bins.collect::<PyResult<_>>()?, &files.layout, sizes), files))
    }

    /// In host memory that `device` addresses as its own.
    pub fn mapped_for(device: u32, sizes: &[usize]) -> PyResult<Vec<Self>> {
        let layout = PackedLayout::new(sizes, ALIGNMENT);
        let bin = |&bytes| MappedHostMemory::new(device, bytes).map(Bin::Mapped).map_err(to_python);
        let bins = layout.bin_sizes.iter().map(bin);
        Ok(Self::divide(bins.collect::<PyResult<_>>()?, &layout, sizes))
    }

    fn divide(bins: Vec<Bin>, layout: &PackedLayout, sizes: &[usize]) -> Vec<Self> {
        let bins: Vec<_> = bins.into_iter().map(Arc::new).collect();
        let extent = |(&(bin, offset), &bytes): (&(usize, usize), &usize)| {
            let (address, _counted) = match &*bins[bin] {
                Bin::File(mapping) => {
                    let address = mapping.as_ptr().addr() + offset;
                    (address, OffloadedBytes::on_file(address..address + bytes))
                }
                Bin::Mapped(segment) => {
                    (segment.address() + offset, OffloadedBytes::in_ram(Offload::Spilled, bytes))
                }
            };
            Self { address, bytes, bin: Arc::clone(&bins[bin]), _counted }
        };
        layout.offsets.iter().zip(sizes).map(extent).collect()
    }

    /// From now on only [`free`] ends it.
    pub fn hand_over(self) {
        ADOPTED.lock().insert(self.address, self);
    }
}

/// The deleter of an extent that was handed over. Any thread may call it, with or without the GIL.
pub extern "C" fn free(address: usize) {
    let mut adopted = ADOPTED.lock();
    let Some(extent) = adopted.remove(&address) else { return };
    if let Bin::File(mapping) = &*extent.bin {
        // Its written pages would stay in RAM for as long as its neighbours live.
        let (start, end) = (mapping.as_ptr().addr(), address + extent.bytes);
        let before = adopted.range(..address).next_back().map_or(0, |(at, it)| at + it.bytes);
        let after = adopted.range(address..).next().map_or(usize::MAX, |(&at, _)| at);
        let page_start = address - address % page_size();
        let unused =
            before.max(page_start).max(start)..after.min(end.next_multiple_of(page_size()));
        #[allow(unsafe_code)]
        // SAFETY: the range is in our mapping, and no extent that is in use overlaps it.
        unsafe {
            pages::revert_to_file(unused)
        };
    }
    // Freeing a segment waits for the device.
    drop(adopted);
}
