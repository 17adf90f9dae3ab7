//! New storages for tensors to move into: torch's own, on a file, or on host memory for a GPU.

use std::fs::File;
use std::sync::Arc;

use memmap2::MmapMut;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use super::Torch;
use super::gate::Aliases;
use crate::allocators::{MappedHostMemory, has_own_cache, to_python};
use crate::place::Place;
use crate::transfer::disk::Folder;
use crate::transfer::{Memory, Shelves, Sink, pages};

/// What torch's CUDA allocator gives, and kernels may count on.
const ALIGNMENT: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Destination {
    /// From torch's own allocator, for a GPU or the host.
    Allocated(Place),
    File,
    /// Host memory that this GPU uses as its own.
    Mapped(u32),
}

pub struct Room<'py> {
    pub storage: Bound<'py, PyAny>,
    pub memory: Memory,
    /// A tensor on `storage` that can replace the old storage's only tensor as it is.
    pub twin: Option<Bound<'py, PyAny>>,
}

/// Room for a list of storages, all in one destination.
pub enum Lodging<'py> {
    /// Each is padded to a multiple of `granule` bytes.
    Storages { rooms: Vec<Room<'py>>, granule: usize },
    /// A file can be mapped only once it is written.
    Files(Vec<File>, Shelves),
}

impl<'py> Lodging<'py> {
    pub fn reserve(
        torch: &Torch<'py>,
        destination: Destination,
        aliases: &[&Aliases<'py>],
        sizes: &[usize],
        folder: &dyn Fn() -> PyResult<Folder>,
    ) -> PyResult<Self> {
        let shelves = || Shelves::pack(sizes.iter().copied(), ALIGNMENT);
        match destination {
            Destination::Allocated(place) => {
                let is_padded = place.is_gpu() && has_own_cache(torch.module.py())?;
                let granule = if is_padded { ALIGNMENT } else { 1 };
                Ok(Self::Storages { rooms: allocate(torch, place, aliases, sizes)?, granule })
            }
            Destination::Mapped(device) => {
                let rooms = map_for_device(torch, device, sizes, &shelves())?;
                Ok(Self::Storages { rooms, granule: ALIGNMENT })
            }
            Destination::File => {
                let (folder, shelves) = (folder()?, shelves());
                Ok(Self::Files(
                    shelves.sizes.iter().map(|_| folder.file()).collect::<PyResult<_>>()?,
                    shelves,
                ))
            }
        }
    }

    pub fn sink(&self, index: usize) -> Sink<'_> {
        match self {
            Self::Storages { rooms, granule } => {
                Sink::Memory { at: rooms[index].memory, granule: *granule }
            }
            Self::Files(files, shelves) => {
                Sink::File { file: &files[shelves.spots[index].0], offset: shelves.spots[index].1 }
            }
        }
    }

    /// Call once the copy is complete.
    pub fn into_storages(self, torch: &Torch<'py>, sizes: &[usize]) -> PyResult<Vec<Room<'py>>> {
        let (files, shelves) = match self {
            Self::Storages { rooms, .. } => return Ok(rooms),
            Self::Files(files, shelves) => (files, shelves),
        };
        let py = torch.module.py();
        let byte = py.import("ctypes")?.getattr("c_ubyte")?;
        let map = |file| {
            let mapping = pages::map_privately(file)?;
            let address = mapping.as_ptr() as usize;
            // The stable ABI for 3.10 has no buffer protocol, so ctypes lends its own.
            let view = byte.mul(mapping.len())?.call_method1("from_address", (address,))?;
            view.setattr("owner", MappedFile { _mapping: mapping })?;
            Ok((view, address))
        };
        let views = files.iter().map(map).collect::<PyResult<Vec<_>>>()?;
        let options = [("dtype", torch.module.getattr("uint8")?)].into_py_dict(py)?;
        let storage = |(&(shelf, offset), bytes): (&(usize, usize), &usize)| {
            options.set_item("offset", offset)?;
            options.set_item("count", bytes)?;
            let tensor =
                torch.module.call_method("frombuffer", (&views[shelf].0,), Some(&options))?;
            let memory = Memory { device: None, address: views[shelf].1 + offset };
            Ok(Room { storage: torch.call("untyped_storage", (tensor,))?, memory, twin: None })
        };
        shelves.spots.iter().zip(sizes).map(storage).collect()
    }
}

fn allocate<'py>(
    torch: &Torch<'py>,
    place: Place,
    aliases: &[&Aliases<'py>],
    sizes: &[usize],
) -> PyResult<Vec<Room<'py>>> {
    let py = torch.module.py();
    let class = torch.module.getattr("UntypedStorage")?;
    // Its `__init__` is empty, but is Python code, in which Ctrl-C could strike.
    let new = class.getattr("__new__")?;
    let options = [("device", torch.module.call_method1("device", (place,))?)].into_py_dict(py)?;
    let empty_like = torch.module.getattr("empty_like")?;
    let in_inference_mode = torch.in_inference_mode()?;
    let storage = |(aliases, &bytes): (&&Aliases<'py>, &usize)| {
        let twin = match aliases.tensors.as_slice() {
            [only] if !in_inference_mode && is_whole_and_plain(torch, only, bytes)? => {
                Some(empty_like.call((only,), Some(&options))?)
            }
            _ => None,
        };
        let storage = match &twin {
            Some(twin) => torch.call("untyped_storage", (twin,))?,
            None => new.call((&class, bytes), Some(&options))?,
        };
        let address = storage.call_method0(pyo3::intern!(py, "data_ptr"))?.extract()?;
        // Under another pluggable allocator, torch does not notice a failed allocation.
        if address == 0 {
            return Err(pyo3::exceptions::PyMemoryError::new_err(format!(
                "{place} is out of memory"
            )));
        }
        if place == Place::Host {
            pages::prefer_huge(address, bytes);
        }
        Ok(Room { storage, memory: Memory { device: place.gpu(), address }, twin })
    };
    aliases.iter().zip(sizes).map(storage).collect()
}

/// Most tensors are their whole storage, and one call then makes both anew.
fn is_whole_and_plain<'py>(
    torch: &Torch<'py>,
    tensor: &Bound<'py, PyAny>,
    bytes: usize,
) -> PyResult<bool> {
    let is = |property| torch.call(property, (tensor,))?.is_truthy();
    Ok(torch.element_bytes(tensor)? == bytes as u64
        && is("is_contiguous")?
        && !is("is_inference")?
        && !is("is_conj")?
        && !is("is_neg")?)
}

fn map_for_device<'py>(
    torch: &Torch<'py>,
    device: u32,
    sizes: &[usize],
    shelves: &Shelves,
) -> PyResult<Vec<Room<'py>>> {
    let segments = shelves
        .sizes
        .iter()
        .map(|&bytes| MappedHostMemory::new(device, bytes).map(Arc::new).map_err(to_python));
    let segments = segments.collect::<PyResult<Vec<_>>>()?;
    let options = [("device", Place::Gpu(device))].into_py_dict(torch.module.py())?;
    let storage = |(&(shelf, offset), &bytes): (&(usize, usize), &usize)| {
        let address = segments[shelf].address() + offset;
        let window = MappedWindow { _segment: Arc::clone(&segments[shelf]), address, bytes };
        let storage = torch.call(
            "untyped_storage",
            (torch.module.call_method("as_tensor", (window,), Some(&options))?,),
        )?;
        if storage.call_method0("data_ptr")?.extract::<usize>()? != address {
            return Err(crate::error::ReclaimError::new_err(
                "nothing was moved: torch would not adopt host memory on this GPU",
            ));
        }
        Ok(Room { storage, memory: Memory { device: Some(device), address }, twin: None })
    };
    shelves.spots.iter().zip(sizes).map(storage).collect()
}

/// Kept alive by the storages that lie in it.
#[pyclass(frozen, module = "reclaim")]
struct MappedFile {
    _mapping: MmapMut,
}

/// One storage's part of a segment. Torch keeps it alive for as long as that storage.
#[pyclass(frozen, module = "reclaim")]
struct MappedWindow {
    _segment: Arc<MappedHostMemory>,
    address: usize,
    bytes: usize,
}

#[pymethods]
impl MappedWindow {
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = [("typestr", "|u1")].into_py_dict(py)?;
        interface.set_item("shape", (self.bytes,))?;
        interface.set_item("data", (self.address, false))?;
        interface.set_item("version", 2)?;
        Ok(interface)
    }
}
