//! Why a call to the driver fails.

use std::ffi::{CStr, c_char};
use std::fmt;
use std::sync::OnceLock;

use super::loader::find;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("{call} failed with {code}")]
    Failed { call: &'static str, code: Code },
    #[error("no NVIDIA driver is installed")]
    NoDriver,
    #[error("CUDA has not started in this process")]
    NotStarted,
    #[error("the NVIDIA driver is too old: it has no {0}")]
    MissingSymbol(&'static str),
}

impl Error {
    /// The nearest code. The CUDA runtime numbers its errors as the driver does.
    pub fn code(&self) -> Code {
        match self {
            Self::Failed { code, .. } => *code,
            Self::NoDriver | Self::NotStarted => Code::NOT_INITIALIZED,
            Self::MissingSymbol(_) => Code::NOT_SUPPORTED,
        }
    }

    /// Whether every later call in the context fails too, so that only a new process helps.
    pub fn is_fatal(&self) -> bool {
        // 214 and 226 are hardware errors, 700 to 721 a kernel's faults, 810 the end of an MPS
        // client, and 911 a fault in an external device.
        matches!(self.code().0, 214 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
    }
}

/// A `CUresult`. It is no enum, because each driver release adds codes.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Code(pub u32);

impl Code {
    pub const SUCCESS: Self = Self(0);
    pub const INVALID_VALUE: Self = Self(1);
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const NOT_INITIALIZED: Self = Self(3);
    pub const INVALID_DEVICE: Self = Self(101);
    pub const NOT_SUPPORTED: Self = Self(801);
    pub const CAPTURE_INVALIDATED: Self = Self(901);
    pub const UNKNOWN: Self = Self(999);

    #[inline]
    pub(crate) fn check(self, call: &'static str) -> Result<()> {
        if self == Self::SUCCESS { Ok(()) } else { Err(Error::Failed { call, code: self }) }
    }

    /// The driver's own name for it.
    fn name(self) -> Option<&'static CStr> {
        type GetErrorName = unsafe extern "C" fn(Code, &mut *const c_char) -> Code;
        static ADDRESS: OnceLock<usize> = OnceLock::new();
        let address = find("cuGetErrorName", &ADDRESS).ok()?;
        let mut name = std::ptr::null();
        // SAFETY: the signature is that in `cuda.h`, and success leaves a static, terminated name.
        unsafe {
            let found = std::mem::transmute::<usize, GetErrorName>(address)(self, &mut name);
            (found == Self::SUCCESS).then(|| CStr::from_ptr(name))
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => out.write_str(&name.to_string_lossy()),
            None => write!(out, "CUDA error {}", self.0),
        }
    }
}
