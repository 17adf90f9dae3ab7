//! Calls into the CUDA driver, by cudarc's signatures.
//!
//! cudarc's own loader panics on a missing symbol, and opens `libcuda.so` first, which may be the
//! toolkit's stub and not the driver that the frameworks use.

use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
use libloading::os::unix::{Library, RTLD_LAZY};

use super::{Code, Error, Result};
use crate::host::libraries::open_loaded;

const DRIVER: &str = "libcuda.so.1";

/// Calls a function of the driver, if that is loaded.
macro_rules! cuda {
    (@inferred $argument:expr) => { _ };
    ($function:ident($($argument:expr),*)) => {{
        static ADDRESS: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        let declared: unsafe fn($(cuda!(@inferred $argument)),*) -> _ =
            cudarc::driver::sys::$function;
        $crate::cuda::loader::find(stringify!($function), &ADDRESS).and_then(|address| {
            $crate::cuda::loader::Declared::at(declared, address)($($argument),*)
                .check(stringify!($function))
        })
    }};
}

pub(crate) use cuda;

pub fn load() -> Result<()> {
    // SAFETY: the driver is safe to load, and is never closed.
    let driver = unsafe { Library::open(Some(DRIVER), RTLD_LAZY) };
    driver.map(std::mem::forget).map_err(|_| Error::NoDriver)
}

/// Only success is remembered, in `known`: the driver may yet be loaded.
#[inline]
pub fn find(name: &'static str, known: &OnceLock<usize>) -> Result<usize> {
    match known.get() {
        Some(&address) => Ok(address),
        None => look_up(name).map(|address| *known.get_or_init(|| address)),
    }
}

#[cold]
fn look_up(name: &'static str) -> Result<usize> {
    let driver = ManuallyDrop::new(open_loaded(DRIVER).ok_or(Error::NotStarted)?);
    // SAFETY: only the symbol's address is taken.
    let symbol = unsafe { driver.get::<usize>(name) };
    Ok(*symbol.map_err(|_| Error::MissingSymbol(name))?)
}

/// One of cudarc's functions, which declare what the driver's take.
pub trait Declared: Sized {
    type InC;

    /// # Safety
    /// `address` must be that of the driver's function of the same name.
    unsafe fn at(self, address: usize) -> Self::InC {
        // SAFETY: the caller vouches for the address, and cudarc for the arguments.
        unsafe { std::mem::transmute_copy(&address) }
    }
}

macro_rules! declare_each_arity {
    ($($first:ident $($rest:ident)*)?) => {
        impl<$($first, $($rest),*)?> Declared for unsafe fn($($first, $($rest),*)?) -> CUresult {
            type InC = unsafe extern "C" fn($($first, $($rest),*)?) -> Code;
        }
        $(declare_each_arity!($($rest)*);)?
    };
}

declare_each_arity!(A B C D E F G);
