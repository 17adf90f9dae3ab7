//! Throws torch's own C++ exceptions, without linking to torch.
//!
//! The type matters: cuDNN's convolutions catch `c10::OutOfMemoryError`, and nothing else, to try a
//! plan that needs less. Each function returns only if torch lacks a symbol that it needs.

use std::ffi::{CStr, CString, c_char, c_void};

use libloading::os::unix::{Library, RTLD_NOW};

const FUNCTION: &CStr = c"custom_malloc";
const FILE: &CStr = c"vramreclaim";
/// Four times the size of `c10::Error` in torch 2.16.
const EXCEPTION_BYTES: usize = 512;

/// The constructor of `c10::Error`, and those of the `std::string` it takes, in each string ABI.
const STRING_ABIS: [[&str; 3]; 2] = [
    [
        "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
        "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEC1EPKcRKS3_",
        "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEED1Ev",
    ],
    ["_ZN3c105ErrorC1ENS_14SourceLocationESs", "_ZNSsC1EPKcRKSaIcE", "_ZNSsD1Ev"],
];

#[repr(C)]
struct SourceLocation {
    function: *const c_char,
    file: *const c_char,
    line: u32,
}

type CppString = [usize; 4];
type NewString = unsafe extern "C-unwind" fn(*mut CppString, *const c_char, *const u8);
type DropString = unsafe extern "C" fn(*mut CppString);
type NewError = unsafe extern "C-unwind" fn(*mut c_void, SourceLocation, *mut CppString);
type AllocateException = unsafe extern "C" fn(usize) -> *mut c_void;
type Throw = unsafe extern "C-unwind" fn(*mut c_void, *const c_void, *const c_void) -> !;
type CheckFail = unsafe extern "C-unwind" fn(*const c_char, *const c_char, u32, *const c_char) -> !;

/// A symbol of torch's, or of a library that it needs.
///
/// # Safety
/// `T` must be the symbol's type.
unsafe fn symbol<T: Copy>(name: &str) -> Option<T> {
    // SAFETY: `RTLD_NOLOAD` runs no code, and torch keeps the library loaded.
    unsafe {
        let c10 = Library::open(Some("libc10_cuda.so"), RTLD_NOW | libc::RTLD_NOLOAD).ok()?;
        c10.get::<T>(name).ok().map(|symbol| *symbol)
    }
}

pub fn throw_out_of_memory(text: &str) -> Option<()> {
    let text = CString::new(text).ok()?;
    // SAFETY: the types are those in the mangled names and the Itanium C++ ABI. The derived class
    // adds no member, so a `c10::Error` with its vtable is one. A vtable's functions start at its
    // third word, with the destructor.
    unsafe {
        let (new_error, [_, new_string, drop_string]) = STRING_ABIS
            .into_iter()
            .find_map(|names| Some((symbol::<NewError>(names[0])?, names)))?;
        let new_string = symbol::<NewString>(new_string)?;
        let drop_string = symbol::<DropString>(drop_string)?;
        let functions = symbol::<*const *const c_void>("_ZTVN3c1016OutOfMemoryErrorE")?.add(2);
        let type_info = symbol::<*const c_void>("_ZTIN3c1016OutOfMemoryErrorE")?;
        let throw = symbol::<Throw>("__cxa_throw")?;

        let error = symbol::<AllocateException>("__cxa_allocate_exception")?(EXCEPTION_BYTES);
        let location = SourceLocation { function: FUNCTION.as_ptr(), file: FILE.as_ptr(), line: 0 };
        let mut string = CppString::default();
        new_string(&mut string, text.as_ptr(), &0);
        new_error(error, location, &mut string);
        drop_string(&mut string);
        error.cast::<*const *const c_void>().write(functions);
        throw(error, type_info, *functions)
    }
}

pub fn throw_runtime_error(text: &str) -> Option<()> {
    let text = CString::new(text).ok()?;
    // SAFETY: the type is the one in the mangled name, and the function copies the text.
    unsafe {
        let fail = symbol::<CheckFail>("_ZN3c106detail14torchCheckFailEPKcS2_jS2_")?;
        fail(FUNCTION.as_ptr(), FILE.as_ptr(), 0, text.as_ptr())
    }
}
