//! Parks NumPy arrays on disk. A file takes the place of an array's pages, at the same addresses,
//! so its views, its DataFrame and whoever borrowed its address all carry on unchanged.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use itertools::Itertools;
use memmap2::MmapMut;
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyWeakrefReference};

use crate::gpu::driver;
use crate::heap::Buffer;
use crate::place::{MIB, Place};
use crate::transfer::away::{Away, PARKED};
use crate::transfer::disk::Folder;
use crate::transfer::pages::{self, Overlay};
use crate::transfer::{self, Job, Memory, Pace, Shelves, Sink};

/// Each array costs a mapping, of which a process may have some 65,000.
pub const SMALLEST_BYTES: u64 = MIB / 4;

struct Parked {
    overlay: Overlay,
    _away: Away,
    /// Its callback removes this entry just before NumPy frees the memory.
    _watcher: Py<PyWeakrefReference>,
}

/// By the address of the array's data.
fn parked() -> MutexGuard<'static, BTreeMap<usize, Parked>> {
    static PARKED: Mutex<BTreeMap<usize, Parked>> = Mutex::new(BTreeMap::new());
    PARKED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn is_parked(address: usize) -> bool {
    parked().contains_key(&address)
}

/// An array that owns ordinary memory, and that no other thread can reach.
pub struct Array<'py> {
    object: Bound<'py, PyAny>,
    address: usize,
    pub bytes: u64,
}

impl<'py> Array<'py> {
    pub fn check(object: &Bound<'py, PyAny>, buffer: Buffer) -> PyResult<Result<Self, String>> {
        let is_plain = object.get_type().is(object.py().import("numpy")?.getattr("ndarray")?);
        Ok(if buffer.borrowed || !is_plain {
            Err("an array subclass, or an array on another object's memory; np.array(it) makes a plain one".into())
        } else if object.getattr("dtype")?.getattr("hasobject")?.is_truthy()? {
            Err("an array of Python objects".into())
        } else if driver::knows_address(buffer.address) {
            Err("an array that is pinned for a GPU".into())
        } else {
            Ok(Self { object: object.clone(), address: buffer.address, bytes: buffer.bytes })
        })
    }

    fn pages(&self) -> std::ops::Range<usize> {
        pages::interior(self.address, self.bytes as usize)
    }
}

pub fn park(
    py: Python<'_>,
    arrays: &[Array<'_>],
    folder: Option<&Path>,
    pace: Pace,
) -> PyResult<()> {
    if arrays.is_empty() {
        return Ok(());
    }
    let folder = Folder::with_room(folder, arrays.iter().map(|array| array.bytes).sum())?;
    let shelves =
        Shelves::pack(arrays.iter().map(|array| array.pages().len()), rustix::param::page_size());
    let files = shelves.sizes.iter().map(|_| folder.file()).collect::<PyResult<Vec<_>>>()?;
    let spots = || {
        arrays
            .iter()
            .zip(&shelves.spots)
            .map(|(array, &(shelf, offset))| (array, &files[shelf], offset))
    };
    let jobs = spots().map(|(array, file, offset)| Job {
        from: in_ram(array.pages().start),
        to: Sink::File { file, offset },
        bytes: array.pages().len(),
    });
    // SAFETY: `arrays` keeps the sources alive, and no other thread can reach them.
    unsafe { transfer::copy(py, &jobs.collect_vec(), pace) }?;

    for (array, file, offset) in spots() {
        let address = array.address;
        let forget = PyCFunction::new_closure(py, None, None, move |_, _| {
            let entry = parked().remove(&address);
            drop(entry);
        })?;
        // NumPy also refuses to resize an array that has a weak reference.
        let watcher = PyWeakrefReference::new_with(&array.object, forget)?.unbind();
        // SAFETY: the file has just been written from these pages, and `watcher` ends the overlay
        // before they are freed.
        let overlay = unsafe { Overlay::new(array.pages(), file, offset) }?;
        let earlier = parked().insert(
            address,
            Parked {
                overlay,
                _away: Away::new(PARKED, Place::Disk, array.bytes),
                _watcher: watcher,
            },
        );
        // An array that was written to since it was parked has been parked again.
        earlier.into_iter().for_each(|mut earlier| earlier.overlay.abandon());
    }
    Ok(())
}

pub fn restore(py: Python<'_>, arrays: &[Array<'_>], pace: Pace) -> PyResult<()> {
    let ranges = arrays
        .iter()
        .filter_map(|array| Some((array.address, parked().get(&array.address)?.overlay.pages())))
        .collect_vec();
    let mut copies = ranges
        .iter()
        .map(|(_, pages)| MmapMut::map_anon(pages.len()))
        .collect::<Result<Vec<_>, _>>()?;
    let jobs = ranges.iter().zip(&mut copies).map(|((_, pages), copy)| {
        pages::prefer_huge(copy.as_ptr() as usize, copy.len());
        Job {
            from: in_ram(pages.start),
            to: Sink::Memory { at: in_ram(copy.as_mut_ptr() as usize), granule: 1 },
            bytes: pages.len(),
        }
    });
    // SAFETY: `arrays` keeps the sources alive, no other thread can reach them, and the copies are new.
    unsafe { transfer::copy(py, &jobs.collect_vec(), pace) }?;

    for ((address, _), copy) in ranges.into_iter().zip(copies) {
        parked().get_mut(&address).map(|entry| entry.overlay.replace_with(copy)).transpose()?;
        let entry = parked().remove(&address);
        drop(entry);
    }
    Ok(())
}

fn in_ram(address: usize) -> Memory {
    Memory { device: None, address }
}
