//! Pointers that C callers pass in. Each is trusted as far as the real driver trusts it.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

use crate::status::*;

/// Where a result goes.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub fn set(&self, value: T) -> Outcome {
        self.set_all(&[value])
    }

    pub fn set_all(&self, values: &[T]) -> Outcome {
        require(!self.0.is_null(), INVALID_VALUE)?;
        // SAFETY: the C API makes the caller supply room for the result.
        unsafe { self.0.copy_from(values.as_ptr(), values.len()) };
        Ok(())
    }

    pub fn set_if_wanted(&self, value: T) {
        self.set(value).ok();
    }

    /// Stores `value` in an argument that goes both ways, and returns what it held.
    pub fn replace(&self, value: T) -> Outcome<T> {
        let before = In(self.0).get()?;
        self.set(value).map(|()| before)
    }
}

/// An argument passed by address.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn get(&self) -> Outcome<T> {
        // SAFETY: the C API makes the caller pass null or a valid value.
        unsafe { self.0.as_ref() }.copied().ok_or(INVALID_VALUE)
    }
}

impl In<c_char> {
    pub fn text(&self) -> String {
        // SAFETY: the C API makes the caller pass a terminated string.
        let text = unsafe { CStr::from_ptr(self.0) };
        text.to_string_lossy().into_owned()
    }
}

/// One end of a copy: simulated memory that the caller has checked, or the program's own.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Address(pub usize);

impl Address {
    pub fn copy_from(self, source: Self, bytes: usize) {
        // SAFETY: both ranges are mapped, as the type says.
        unsafe { std::ptr::copy(source.0 as *const u8, self.0 as *mut u8, bytes) }
    }

    pub fn fill(self, value: u8, bytes: usize) {
        // SAFETY: the range is mapped, as the type says.
        unsafe { std::ptr::write_bytes(self.0 as *mut u8, value, bytes) }
    }
}

/// Calls one of our own entry points, and returns the result that it stores.
pub fn fetch<T: Default>(call: impl FnOnce(Out<T>) -> Code) -> Outcome<T> {
    let mut result = T::default();
    let code = call(Out(&mut result));
    require(code == SUCCESS, code).map(|()| result)
}
