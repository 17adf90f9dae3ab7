//! Why an allocation fails.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytesize::ByteSize;
use vramreclaim_platform::cuda::{self, Code, DeviceId};
use vramreclaim_platform::host::fork;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the GPU has no room for it")]
    DeviceFull,
    #[error("it would exceed vram_limit")]
    OverLimit,
    #[error("only {} more host memory can be taken safely", ByteSize(*.room as u64))]
    HostFull { room: usize },
    #[error(transparent)]
    Driver(cuda::Error),
    #[error("this GPU or its driver has no {0}")]
    Unsupported(&'static str),
    #[error("there is no GPU {}", *.0 as i32)]
    NoSuchDevice(DeviceId),
    #[error("memory was allocated or freed while its move was being planned")]
    PagesChanged,
    #[error("the size is negative")]
    NegativeSize,
    #[error("CUDA cannot be used in a forked process: use the 'spawn' start method")]
    Forked,
    #[error("the allocator hit a bug and has stopped: please report it")]
    Panicked,
}

impl Error {
    /// Whether freeing other memory could help.
    pub fn is_exhaustion(&self) -> bool {
        matches!(self, Self::DeviceFull | Self::OverLimit | Self::HostFull { .. })
    }

    /// The nearest `cudaError_t`.
    pub fn cuda_code(&self) -> u32 {
        let code = match self {
            Self::DeviceFull | Self::OverLimit | Self::HostFull { .. } => Code::OUT_OF_MEMORY,
            Self::Driver(error) => error.code(),
            Self::Forked => Code::NOT_INITIALIZED,
            Self::Unsupported(_) => Code::NOT_SUPPORTED,
            Self::NoSuchDevice(_) => Code::INVALID_DEVICE,
            Self::NegativeSize => Code::INVALID_VALUE,
            Self::PagesChanged | Self::Panicked => Code::UNKNOWN,
        };
        code.0
    }
}

impl From<cuda::Error> for Error {
    fn from(error: cuda::Error) -> Self {
        if error.code() == Code::OUT_OF_MEMORY { Self::DeviceFull } else { Self::Driver(error) }
    }
}

impl<T> From<std::sync::PoisonError<T>> for Error {
    fn from(_: std::sync::PoisonError<T>) -> Self {
        Self::Panicked
    }
}

/// Keeps a panic from unwinding into C. The lock it poisons stops later calls.
pub fn contain_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Error::Panicked))
}

/// Call it before taking any lock, which a forked child may have inherited locked.
#[inline]
pub fn require_parent() -> Result<()> {
    if fork::is_child() { Err(Error::Forked) } else { Ok(()) }
}
