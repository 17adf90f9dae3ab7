//! `park()`, `spill()` and `restore()`.

use std::cmp::Reverse;
use std::path::PathBuf;

use bytesize::ByteSize;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::manifest::{Manifest, Order};
use super::oom::is_out_of_memory;
use super::run::Run;
use crate::error::{ReclaimError, guarded};
use crate::frameworks::torch::Torch;
use crate::frameworks::torch::lodging::Destination;
use crate::frameworks::torch::relocate::relocate;
use crate::heap::Buffer;
use crate::machine;
use crate::notebook::{Notebook, Target};
use crate::place::Place;
use crate::report::Report;
use crate::transfer::away::{PARKED, SPILLED};
use crate::transfer::disk::Folder;
use crate::transfer::{Pace, arrays};

#[derive(Clone, Copy, PartialEq)]
enum Move {
    ParkAnywhere,
    ParkInRam,
    ParkOnDisk,
    Spill,
    Restore,
}

/// Moves tensors off the GPU, to RAM or disk. With no target, all that are on a GPU.
#[pyfunction]
#[pyo3(signature = (*targets, to="auto", folder=None, force=false))]
pub fn park(
    targets: &Bound<'_, PyTuple>,
    to: &str,
    folder: Option<PathBuf>,
    force: bool,
) -> PyResult<Report> {
    guarded(|| {
        let how = match to.trim().to_lowercase().as_str() {
            "auto" => Move::ParkAnywhere,
            "ram" | "cpu" | "host" => Move::ParkInRam,
            "disk" => Move::ParkOnDisk,
            _ => {
                return Err(PyValueError::new_err(format!(
                    "to must be \"auto\", \"ram\" or \"disk\", not {to:?}. A path goes in folder"
                )));
            }
        };
        let expand = |folder| {
            targets
                .py()
                .import("os.path")?
                .call_method1("expanduser", (folder,))?
                .extract::<PathBuf>()
        };
        let folder = folder.map(expand).transpose()?;
        folder.as_deref().map(Folder::require).transpose()?;
        how.carry_out(targets, folder, force)
    })
}

/// Moves tensors to host memory, where they stay usable CUDA tensors.
#[pyfunction]
#[pyo3(signature = (*targets, force=false))]
pub fn spill(targets: &Bound<'_, PyTuple>, force: bool) -> PyResult<Report> {
    if targets.is_empty() {
        return Err(PyTypeError::new_err("say what to spill, as in spill(\"optimizer\")"));
    }
    guarded(|| Move::Spill.carry_out(targets, None, force))
}

/// Brings parked or spilled memory back to where it was. With no target, all of it.
#[pyfunction]
#[pyo3(signature = (*targets, force=false))]
pub fn restore(targets: &Bound<'_, PyTuple>, force: bool) -> PyResult<Report> {
    guarded(|| Move::Restore.carry_out(targets, None, force))
}

impl Move {
    fn carry_out(
        self,
        targets: &Bound<'_, PyTuple>,
        folder: Option<PathBuf>,
        force: bool,
    ) -> PyResult<Report> {
        let (py, notebook) = (targets.py(), Notebook::current(targets.py())?);
        let targets = Target::resolve(&notebook, targets)?;
        let mut run = Run::begin(notebook, false)?;
        if run.is_halted() {
            return run.finish();
        }
        let torch = Torch::if_imported(py)?;
        let wants = |buffer: Buffer| self.wants(buffer, !targets.is_empty());
        let order = Order { wants: &wants, spares_other_models: self != Self::Restore, force };
        let mut manifest = Manifest::draw_up(&mut run, torch.as_ref(), &targets, &order)?;
        self.choose_destinations(&mut manifest)?;

        let (verb, label, arrays_to, nothing) = match self {
            Self::Spill => ("Spilled", "Spilling", Place::Host, "nothing there is on a GPU"),
            Self::Restore => {
                ("Restored", "Restoring", Place::Host, "nothing there is parked or spilled")
            }
            Self::ParkOnDisk => {
                ("Parked", "Parking", Place::Disk, "nothing there is on a GPU or in RAM")
            }
            _ => (
                "Parked",
                "Parking",
                Place::Disk,
                "nothing there is on a GPU; to=\"disk\" parks host data",
            ),
        };
        run.report.moved = manifest.items(verb, arrays_to);
        if run.report.moved.is_empty() && run.report.skipped.is_empty() {
            run.notes.add(nothing);
        }

        let pace = Pace { label, interruptible: true };
        if let Some(torch) = &torch {
            let outcome = relocate(torch, &mut manifest.cargo, folder.as_deref(), pace);
            outcome.map_err(|error| explain_shortage(py, error, &mut run))?;
        }
        match self {
            Self::Restore => arrays::restore(py, &manifest.arrays, pace)?,
            _ => arrays::park(py, &manifest.arrays, folder.as_deref(), pace)?,
        }
        if self == Self::ParkOnDisk {
            run.expect(Place::Host, manifest.host_bytes);
        }
        drop((manifest, torch));
        run.finish()
    }

    fn wants(self, buffer: Buffer, is_named: bool) -> bool {
        match self {
            Self::ParkAnywhere | Self::ParkInRam => {
                buffer.place.is_gpu() || buffer.away == Some(SPILLED)
            }
            Self::ParkOnDisk => {
                buffer.place.is_gpu()
                    || buffer.place == Place::Host && (is_named || buffer.away.is_some())
            }
            Self::Spill => buffer.place.is_gpu() || buffer.away == Some(PARKED),
            Self::Restore => buffer.away.is_some(),
        }
    }

    /// Checks the room in RAM first: running out of it kills the kernel.
    fn choose_destinations(self, manifest: &mut Manifest<'_>) -> PyResult<()> {
        if self == Self::Spill {
            manifest.cargo.retain(|cargo| cargo.origin.is_gpu());
            manifest.arrays.clear();
        }
        // Large first, so that restoring fragments nothing, and small ones fill the last of the RAM.
        manifest.cargo.sort_by_key(|cargo| Reverse(cargo.bytes));
        let room = machine::ram()?.room_bytes();
        let mut needed: u64 =
            manifest.arrays.iter().filter(|_| self == Self::Restore).map(|array| array.bytes).sum();
        for cargo in &mut manifest.cargo {
            let fits = needed + cargo.bytes as u64 <= room;
            cargo.destination = match (self, cargo.origin) {
                (Self::Spill, Place::Gpu(device)) => Destination::Mapped(device),
                (Self::Restore | Self::Spill, origin) => Destination::Allocated(origin),
                (Self::ParkInRam, _) => Destination::Allocated(Place::Host),
                (Self::ParkAnywhere, _) if fits => Destination::Allocated(Place::Host),
                _ => Destination::File,
            };
            needed += if cargo.place() == Place::Host { cargo.bytes as u64 } else { 0 };
        }
        if needed > room {
            return Err(ReclaimError::new_err(format!(
                "nothing was moved, because it needs {} of RAM and only {} can be spared. Park something to disk, or move less",
                ByteSize(needed),
                ByteSize(room),
            )));
        }
        Ok(())
    }
}

/// Gives back the room that was reserved before it ran out.
fn explain_shortage(py: Python<'_>, error: PyErr, run: &mut Run<'_>) -> PyErr {
    if let Err(interrupted) = run.trim() {
        return interrupted;
    }
    if !is_out_of_memory(error.value(py)) {
        return error;
    }
    let needed = run
        .report
        .moved
        .iter()
        .map(|item| format!("{} on {}", ByteSize(item.bytes), item.device))
        .collect::<Vec<_>>();
    let explained = ReclaimError::new_err(format!(
        "nothing was moved, because there is no room for {}. Run free_all(), or park or release something else, then try again",
        needed.join(" and "),
    ));
    explained.set_cause(py, Some(error));
    explained
}
