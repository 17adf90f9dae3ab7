//! The shared libraries in this process.

use std::fs::File;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::endian::AnyEndian;
use libloading::os::unix::{Library, RTLD_LAZY};

/// How the names of NVIDIA's own libraries begin. They allocate only for whoever calls them.
const TOOLKIT: [&str; 12] = [
    "libcuda.",
    "libcudart",
    "libcublas",
    "libcudnn",
    "libcufft",
    "libcufile",
    "libcupti",
    "libcurand",
    "libcusolver",
    "libcusparse",
    "libnccl",
    "libnv",
];

/// Opens a library only if it is already loaded.
pub fn open_loaded(path: &str) -> Option<Library> {
    // SAFETY: with `RTLD_NOLOAD` no code runs.
    unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

/// The loaded libraries that carry CUDA kernels, other than the toolkit's.
pub fn with_kernels() -> Vec<PathBuf> {
    let loaded = plt_rs::collect_modules().into_iter().map(|module| PathBuf::from(module.name()));
    loaded.filter(|path| !is_toolkit(path) && has_kernels(path)).collect()
}

fn is_toolkit(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    TOOLKIT.iter().any(|prefix| name.starts_with(prefix))
}

/// Imports would not show a library that links the CUDA runtime statically. This section does.
fn has_kernels(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return false };
    ElfStream::<AnyEndian, _>::open_stream(file)
        .is_ok_and(|mut elf| matches!(elf.section_header_by_name(".nv_fatbin"), Ok(Some(_))))
}
