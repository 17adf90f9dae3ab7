//! Makes torch's own C++ exceptions, without linking to torch.
//!
//! The type matters: cuDNN's convolutions catch `c10::OutOfMemoryError`, and nothing else, to try a
//! plan that needs less.

use std::ffi::{CStr, CString, c_char, c_void};

use vramreclaim_platform::host::libraries::open_loaded;

const FUNCTION: &CStr = c"custom_malloc";
const FILE: &CStr = c"vramreclaim";
/// `c10::Error` takes 128 bytes in torch 2.16. The rest is room for it to grow.
const EXCEPTION_BYTES: usize = 4096;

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
    // SAFETY: the caller vouches for the type, and torch keeps the library loaded.
    unsafe { open_loaded("libc10_cuda.so")?.get::<T>(name) }.ok().map(|symbol| *symbol)
}

/// `c10::OutOfMemoryError`, as it is mangled.
pub const OUT_OF_MEMORY: &str = "N3c1016OutOfMemoryErrorE";
/// `c10::Error`, which Python sees as `RuntimeError`.
pub const ERROR: &str = "N3c105ErrorE";

/// All that it takes to make and throw one class of exception.
#[derive(Clone, Copy)]
pub struct Class {
    new_string: NewString,
    drop_string: DropString,
    new_error: NewError,
    allocate: AllocateException,
    throw: Throw,
    /// The vtable's functions, which start at its third word, with the destructor.
    functions: *const *const c_void,
    type_info: *const c_void,
}

impl Class {
    /// `None` if torch lacks a symbol that it takes.
    pub fn find(mangled: &str) -> Option<Self> {
        // SAFETY: the types are those in the mangled names and the Itanium C++ ABI.
        unsafe {
            let (new_error, [_, new_string, drop_string]) =
                STRING_ABIS.into_iter().find_map(|names| Some((symbol(names[0])?, names)))?;
            Some(Self {
                new_string: symbol(new_string)?,
                drop_string: symbol(drop_string)?,
                new_error,
                allocate: symbol("__cxa_allocate_exception")?,
                throw: symbol("__cxa_throw")?,
                functions: symbol::<*const *const c_void>(&format!("_ZTV{mangled}"))?.add(2),
                type_info: symbol(&format!("_ZTI{mangled}"))?,
            })
        }
    }

    pub(super) fn instantiate(self, text: &str) -> Exception {
        let text = CString::new(text).unwrap_or_default();
        let location = SourceLocation { function: FUNCTION.as_ptr(), file: FILE.as_ptr(), line: 0 };
        let mut string = CppString::default();
        // SAFETY: the derived class adds no member, so a `c10::Error` with its vtable is one.
        unsafe {
            let object = (self.allocate)(EXCEPTION_BYTES);
            (self.new_string)(&mut string, text.as_ptr(), &0);
            (self.new_error)(object, location, &mut string);
            (self.drop_string)(&mut string);
            object.cast::<*const *const c_void>().write(self.functions);
            Exception { object, class: self }
        }
    }
}

/// An exception that is ready to be thrown.
#[derive(Clone, Copy)]
pub(super) struct Exception {
    object: *mut c_void,
    class: Class,
}

impl Exception {
    /// # Safety
    /// C++ must catch it, and no Rust frame on the way may have anything to drop or catch. Such a
    /// frame would call our unwinder, which in a portable build is not the one that C++ is using.
    pub unsafe fn throw(self) -> ! {
        // SAFETY: `instantiate` made the object, and the caller vouches for the frames.
        unsafe { (self.class.throw)(self.object, self.class.type_info, *self.class.functions) }
    }
}
