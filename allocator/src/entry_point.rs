//! Calls into the CUDA driver, by cudarc's signatures.
//!
//! cudarc's own loader panics on a missing symbol, and opens `libcuda.so` first, which may be the
//! toolkit's stub and not the driver that the frameworks use.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
use libloading::os::unix::{Library, RTLD_LAZY};

use crate::Code;

/// Calls a driver function, and gives its code, or why it could not be called.
#[macro_export]
macro_rules! call_driver {
    (@inferred $argument:expr) => { _ };
    ($loading:expr, $function:ident($($argument:expr),*)) => {{
        static ADDRESS: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        let declared: unsafe fn($($crate::call_driver!(@inferred $argument)),*) -> _ =
            cudarc::driver::sys::$function;
        match $crate::entry_point::find(stringify!($function), $loading, &ADDRESS) {
            Ok(address) => Ok($crate::entry_point::Declared::at(declared, address)($($argument),*)),
            Err(missing) => Err(missing),
        }
    }};
}

#[derive(Clone, Copy)]
pub enum Loading {
    IfNeeded,
    /// The driver counts as missing until something else has loaded it.
    Never,
}

#[derive(Clone, Copy)]
pub enum Missing {
    Driver,
    Symbol(&'static str),
}

/// Only success is remembered, in `known`: the driver may yet be loaded.
#[inline]
pub fn find(
    name: &'static str,
    loading: Loading,
    known: &OnceLock<usize>,
) -> Result<usize, Missing> {
    match known.get() {
        Some(&address) => Ok(address),
        None => look_up(name, loading).map(|address| *known.get_or_init(|| address)),
    }
}

#[cold]
fn look_up(name: &'static str, loading: Loading) -> Result<usize, Missing> {
    let flags = match loading {
        Loading::IfNeeded => RTLD_LAZY,
        Loading::Never => RTLD_LAZY | libc::RTLD_NOLOAD,
    };
    // SAFETY: the driver is safe to load, and the symbol is not called.
    unsafe {
        let driver = Library::open(Some("libcuda.so.1"), flags).map_err(|_| Missing::Driver)?;
        let driver = std::mem::ManuallyDrop::new(driver);
        let symbol = driver.get::<*const ()>(name.as_bytes()).map_err(|_| Missing::Symbol(name))?;
        Ok(symbol.into_raw() as usize)
    }
}

/// One of cudarc's functions, which declare what the driver's take.
pub trait Declared {
    type InC;

    /// # Safety
    /// `address` must be that of the driver's function of the same name.
    unsafe fn at(self, address: usize) -> Self::InC;
}

macro_rules! declare_each_arity {
    ($($first:ident $($rest:ident)*)?) => {
        impl<$($first, $($rest),*)?> Declared for unsafe fn($($first, $($rest),*)?) -> CUresult {
            type InC = unsafe extern "C" fn($($first, $($rest),*)?) -> Code;

            unsafe fn at(self, address: usize) -> Self::InC {
                // SAFETY: the caller vouches for the address, and cudarc for the arguments.
                unsafe { std::mem::transmute::<usize, Self::InC>(address) }
            }
        }
        $(declare_each_arity!($($rest)*);)?
    };
}

declare_each_arity!(A B C D E F G);
