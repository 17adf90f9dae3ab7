//! The native call stack. Reading it is slow, and takes the dynamic loader's lock.

use std::ffi::{CStr, c_char, c_void};

/// Deep enough to reach from an allocator up through torch's dispatcher.
const DEPTH: usize = 96;

pub struct Frame {
    pub library: String,
    pub symbol: String,
}

fn describe(address: *mut c_void) -> Frame {
    let text = |name: *const c_char| {
        // SAFETY: `dladdr` leaves null or a terminated name.
        let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
        name.unwrap_or_default().to_string_lossy().into_owned()
    };
    // SAFETY: null is valid for every field, and `dladdr` takes any address.
    let found = unsafe {
        let mut found = std::mem::zeroed();
        libc::dladdr(address, &mut found);
        found
    };
    Frame { library: text(found.dli_fname), symbol: text(found.dli_sname) }
}

/// Innermost first.
pub fn frames() -> impl DoubleEndedIterator<Item = Frame> {
    let mut addresses = [std::ptr::null_mut(); DEPTH];
    // SAFETY: the length is the array's own.
    let count = unsafe { libc::backtrace(addresses.as_mut_ptr(), DEPTH as i32) };
    addresses.into_iter().take(count as usize).map(describe)
}

/// The path of the library that called the one which this code is linked into.
pub fn calling_library() -> Option<String> {
    let own = describe(describe as *mut c_void).library;
    let libraries = frames().map(|frame| frame.library);
    libraries.skip_while(|library| *library != own).find(|library| *library != own)
}
