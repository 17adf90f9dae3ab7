//! The files that memory is parked in. They have no name, so they vanish with the process.

use std::fs::File;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rustix::fs::{statfs, statvfs};

use crate::error::ReclaimError;
use crate::place::MIB;

/// Left free, so that the notebook can still be saved.
const SPARE_BYTES: u64 = 256 * MIB;
const RAMFS_MAGIC: u64 = 0x8584_58f6;

pub struct Folder(PathBuf);

impl Folder {
    /// `chosen`, or else the first usual folder that is on a disk and has room.
    pub fn with_room(chosen: Option<&Path>, bytes: u64) -> PyResult<Self> {
        let usual = [std::env::temp_dir(), "/var/tmp".into(), ".".into()];
        let mut problems = Vec::new();
        for path in chosen.map_or(usual.to_vec(), |chosen| vec![chosen.to_owned()]) {
            match check(&path, bytes) {
                Ok(()) => return Ok(Self(path)),
                Err(problem) => problems.push(format!("{} {problem}", path.display())),
            }
        }
        Err(ReclaimError::new_err(format!(
            "nothing was moved, because {} must go to disk and {}. Choose another folder, or park less",
            ByteSize(bytes),
            problems.join("; "),
        )))
    }

    /// Rejects a mistyped folder even when nothing turns out to need it.
    pub fn require(path: &Path) -> PyResult<()> {
        match path.is_dir() {
            true => Ok(()),
            false => Err(PyValueError::new_err(format!(
                "{path:?} is not a folder; create it, or leave the folder out"
            ))),
        }
    }

    /// A file that only this user can read.
    pub fn file(&self) -> PyResult<File> {
        use std::os::unix::fs::PermissionsExt;
        let private =
            |file: File| file.set_permissions(PermissionsExt::from_mode(0o600)).map(|()| file);
        tempfile::tempfile_in(&self.0).and_then(private).map_err(|error| {
            ReclaimError::new_err(format!(
                "nothing was moved, because no file could be made in {}: {error}",
                self.0.display()
            ))
        })
    }
}

fn check(path: &Path, bytes: u64) -> Result<(), String> {
    let unreadable = |error| format!("cannot be used ({error})");
    let kind = statfs(path).map_err(unreadable)?.f_type as u64;
    if kind == libc::TMPFS_MAGIC as u64 || kind == RAMFS_MAGIC {
        return Err("is itself in RAM".into());
    }
    rustix::fs::access(path, rustix::fs::Access::WRITE_OK).map_err(unreadable)?;
    let space = statvfs(path).map_err(unreadable)?;
    let free_bytes = space.f_bavail * space.f_frsize;
    if free_bytes < bytes + SPARE_BYTES {
        Err(format!("has only {} free", ByteSize(free_bytes)))
    } else {
        Ok(())
    }
}
