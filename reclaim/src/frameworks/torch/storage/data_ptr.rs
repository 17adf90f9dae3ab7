//! The `DataPtr` inside a `c10::StorageImpl`, which says who owns a storage's memory.
//!
//! Python can wrap foreign memory only in a storage that cannot be resized, and torch leaves a
//! tensor larger than its storage when a resize fails. So our memory goes into an ordinary storage.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::intern;
use pyo3::prelude::*;

use crate::base::Place;
use crate::frameworks::torch::compat::{Feature, SelfTest, expect};
use crate::frameworks::torch::{Torch, compat};
use crate::offload::{Extent, extent};

type Deleter = extern "C" fn(usize);

/// How a `StorageImpl` begins. Even the smallest has more words than these.
#[repr(C)]
#[derive(Clone, Copy)]
struct Head {
    vtable_and_counts: [usize; 2],
    data: usize,
    deleter: usize,
    context: usize,
    device: usize,
    bytes: usize,
}

#[derive(PartialEq)]
pub enum Owner {
    /// The storage itself, through torch's allocator or ours.
    Itself,
    /// A file that torch has mapped, of which the storage is a slice, as after `from_pretrained`.
    MappedFile,
    Other,
}

/// Proof that this torch lays a storage out as [`Head`] says, with the deleters that it uses.
pub struct Layout {
    cpu_allocator: usize,
    slice: usize,
    mapped_file: usize,
}

impl Layout {
    pub fn get(torch: &Torch<'_>) -> PyResult<&'static Self> {
        static TEST: SelfTest<Layout> = SelfTest::new();
        TEST.require(torch.module.py(), Feature::Walk, || Self::probe(torch))
    }

    fn probe(torch: &Torch<'_>) -> PyResult<Self> {
        static WAS_DELETED: AtomicBool = AtomicBool::new(false);
        extern "C" fn note_deletion(_: usize) {
            WAS_DELETED.store(true, Relaxed);
        }
        let py = torch.module.py();
        let whole = torch.new_storage(Place::Host, 100)?;
        let slice = whole.get_item(pyo3::types::PySlice::new(py, 8, 20, 1))?;
        let file = whole.get_type().call_method1("from_file", ("/proc/self/exe", false, 1))?;
        let address = torch.address(&whole)?;
        let (own, part) = (read(&whole)?, read(&slice)?);
        expect(
            (own.data, own.context, own.bytes) == (address, address, 100)
                && (part.data, part.context, part.bytes)
                    == (address + 8, pointer(&whole)?.addr(), 12),
            "a storage has its usual layout",
        )?;
        let this = Self {
            cpu_allocator: own.deleter,
            slice: part.deleter,
            mapped_file: read(&file)?.deleter,
        };

        // SAFETY: `whole` outlives the storage, whose deleter frees nothing.
        let lent = unsafe { this.wrap(torch, Place::Host, address, 100, note_deletion) }?;
        let is_adopted = (torch.address(&lent)?, torch.storage_bytes(&lent)?) == (address, 100);
        lent.call_method1("resize_", (200,))?;
        expect(
            is_adopted && WAS_DELETED.load(Relaxed),
            "a storage frees its memory through its deleter",
        )?;
        Ok(this)
    }

    /// Of a CPU storage.
    pub fn owner(&self, storage: &Bound<'_, PyAny>) -> PyResult<Owner> {
        let Head { deleter, context, .. } = read(storage)?;
        if deleter == self.cpu_allocator || deleter == extent::free as Deleter as usize {
            return Ok(Owner::Itself);
        }
        // SAFETY: a slice's context is the storage that it was cut from, which it keeps alive.
        let whole = (deleter == self.slice).then(|| unsafe { (*(context as *const Head)).deleter });
        Ok(if whole == Some(self.mapped_file) { Owner::MappedFile } else { Owner::Other })
    }

    /// Whether its memory is from torch's allocator of pinned memory. CUDA must have started.
    pub fn is_pinned_by_torch(
        &self,
        torch: &Torch<'_>,
        storage: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        Ok(read(storage)?.deleter == read(&torch.new_pinned_storage(1)?)?.deleter)
    }

    /// An ordinary storage on `device` that owns the extent.
    pub fn adopt<'py>(
        &self,
        torch: &Torch<'py>,
        device: Place,
        extent: Extent,
    ) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: the extent lives until `extent::free` is called with its address.
        let storage =
            unsafe { self.wrap(torch, device, extent.address, extent.bytes, extent::free) }?;
        extent.hand_over();
        Ok(storage)
    }

    /// # Safety
    /// `device` must be able to use the range until `deleter` is called with its address.
    unsafe fn wrap<'py>(
        &self,
        torch: &Torch<'py>,
        device: Place,
        address: usize,
        bytes: usize,
        deleter: Deleter,
    ) -> PyResult<Bound<'py, PyAny>> {
        let storage = torch.new_storage(device, 0)?;
        let head = pointer(&storage)?;
        // SAFETY: the storage is new and ours alone. It has no memory, and a context is freed as
        // its destructor would free it: torch 2.6 makes one under a pluggable allocator.
        unsafe {
            expect(((*head).data, (*head).bytes) == (0, 0), "an empty storage has no memory")?;
            if (*head).context != 0 {
                std::mem::transmute::<usize, Deleter>((*head).deleter)((*head).context);
            }
            ((*head).data, (*head).context, (*head).bytes) = (address, address, bytes);
            (*head).deleter = deleter as usize;
        }
        Ok(storage)
    }
}

fn pointer(storage: &Bound<'_, PyAny>) -> PyResult<*mut Head> {
    Ok(storage.getattr(intern!(storage.py(), compat::STORAGE_IMPL))?.extract::<usize>()? as _)
}

fn read(storage: &Bound<'_, PyAny>) -> PyResult<Head> {
    // SAFETY: the storage keeps its `StorageImpl` alive, and any bits are valid for a `Head`.
    Ok(unsafe { pointer(storage)?.read() })
}
