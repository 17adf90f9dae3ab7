//! Makes torch's own C++ exceptions, without linking to torch.
//!
//! The type matters: cuDNN's convolutions catch `c10::OutOfMemoryError`, and nothing else, to try a
//! plan that needs less.
#![allow(unsafe_code)]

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

/// `c10::OutOfMemoryError`, as it is mangled.
pub const OUT_OF_MEMORY: &str = "N3c1016OutOfMemoryErrorE";
/// `c10::Error`, which Python sees as `RuntimeError`.
pub const ERROR: &str = "N3c105ErrorE";

/// An exception that is ready to be thrown.
#[derive(Clone, Copy)]
pub struct Exception {
    object: *mut c_void,
    type_info: *const c_void,
    destructor: *const c_void,
    throw: Throw,
}

impl Exception {
    /// `None` if torch lacks a symbol that it takes.
    pub fn new(class: &str, text: &str) -> Option<Self> {
        let text = CString::new(text).ok()?;
        // SAFETY: the types are those in the mangled names and the Itanium C++ ABI. The derived
        // class adds no member, so a `c10::Error` with its vtable is one. A vtable's functions
        // start at its third word, with the destructor.
        unsafe {
            let (new_error, [_, new_string, drop_string]) = STRING_ABIS
                .into_iter()
                .find_map(|names| Some((symbol::<NewError>(names[0])?, names)))?;
            let new_string = symbol::<NewString>(new_string)?;
            let drop_string = symbol::<DropString>(drop_string)?;
            let functions = symbol::<*const *const c_void>(&format!("_ZTV{class}"))?.add(2);
            let type_info = symbol(&format!("_ZTI{class}"))?;
            let throw = symbol("__cxa_throw")?;

            let object = symbol::<AllocateException>("__cxa_allocate_exception")?(EXCEPTION_BYTES);
            let location =
                SourceLocation { function: FUNCTION.as_ptr(), file: FILE.as_ptr(), line: 0 };
            let mut string = CppString::default();
            new_string(&mut string, text.as_ptr(), &0);
            new_error(object, location, &mut string);
            drop_string(&mut string);
            object.cast::<*const *const c_void>().write(functions);
            Some(Self { object, type_info, destructor: *functions, throw })
        }
    }

    /// # Safety
    /// C++ must catch it, and no Rust frame on the way may have anything to drop or catch. Such a
    /// frame would call our unwinder, which in a portable build is not the one that C++ is using.
    pub unsafe fn throw(self) -> ! {
        // SAFETY: `new` made the object, and the caller vouches for the frames.
        unsafe { (self.throw)(self.object, self.type_info, self.destructor) }
    }
}
