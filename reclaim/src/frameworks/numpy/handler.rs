//! The memory handler (NEP 49) that owns a parked array's data.
//!
//! NumPy frees and resizes data only through the array's handler. Ours ends the overlay and then
//! passes the block on to NumPy's own, so the two cannot happen apart or out of order.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;

use crate::base::ReclaimError;
use crate::heap::cpython;
use crate::offload::overlay;

const CAPSULE: &CStr = c"mem_handler";
const NUMPYS_OWN: &CStr = c"default_allocator";
const OURS: &[u8] = b"vramreclaim";
const OWNS_DATA: c_int = 4;

/// `PyArrayObject_fields`, from NumPy 1.22 on.
#[repr(C)]
struct Fields {
    object: ffi::PyObject,
    data: usize,
    dimensions: c_int,
    shape_strides_base_and_dtype: [usize; 4],
    flags: c_int,
    weak_references_and_buffer_info: [usize; 2],
    handler: *mut ffi::PyObject,
}

/// `PyDataMem_Handler`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Handler {
    name: [c_char; 127],
    version: u8,
    context: usize,
    malloc: unsafe extern "C" fn(usize, usize) -> usize,
    calloc: unsafe extern "C" fn(usize, usize, usize) -> usize,
    realloc: unsafe extern "C" fn(usize, usize, usize) -> usize,
    free: unsafe extern "C" fn(usize, usize, usize),
}

static UPSTREAM: OnceLock<Handler> = OnceLock::new();

pub struct Handlers {
    array: Py<pyo3::types::PyType>,
    numpys: Py<PyAny>,
    ours: Py<PyAny>,
}

impl Handlers {
    /// Checks the layouts above on a new array.
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static HANDLERS: PyOnceLock<Handlers> = PyOnceLock::new();
        HANDLERS.get_or_try_init(py, || {
            let numpy = py.import("numpy")?;
            let version = numpy.getattr("__version__")?;
            let unknown = || {
                ReclaimError::new_err(format!("NumPy {version} keeps its arrays in an unknown way"))
            };
            // A new context has NumPy's own handler, whichever the user has set.
            let context = py.import("contextvars")?.call_method0("Context")?;
            let probe = context.call_method1("run", (numpy.getattr("empty")?, 1))?;
            let address: usize = probe.getattr("ctypes")?.getattr("data")?.extract()?;
            if probe.get_type().getattr("__basicsize__")?.extract::<usize>()? != size_of::<Fields>()
            {
                return Err(unknown());
            }
            // SAFETY: the object is that large, and its last field is used only if the rest agree.
            let numpys = unsafe {
                let fields = &*probe.as_ptr().cast::<Fields>();
                let is_known = (fields.data, fields.dimensions) == (address, 1)
                    && fields.flags & OWNS_DATA != 0;
                Bound::from_borrowed_ptr_or_opt(
                    py,
                    if is_known { fields.handler } else { ptr::null_mut() },
                )
            };
            let numpys = numpys.ok_or_else(unknown)?;
            let table = numpys.cast::<PyCapsule>()?.pointer_checked(Some(CAPSULE))?;
            // SAFETY: a capsule of that name holds a handler, whose name is terminated.
            let (upstream, name) = unsafe {
                let upstream = table.cast::<Handler>().as_ref();
                (*upstream, CStr::from_ptr(upstream.name.as_ptr()))
            };
            if (name, upstream.version) != (NUMPYS_OWN, 1) {
                return Err(unknown());
            }
            UPSTREAM.get_or_init(|| upstream);
            let name = std::array::from_fn(|at| OURS.get(at).map_or(0, |&byte| byte as c_char));
            let table =
                ptr::from_mut(Box::leak(Box::new(Handler { name, realloc, free, ..upstream })));
            // SAFETY: the table and the name are never freed.
            let ours = unsafe {
                let capsule = ffi::PyCapsule_New(table.cast::<c_void>(), CAPSULE.as_ptr(), None);
                Bound::from_owned_ptr_or_err(py, capsule)
            }?;
            Ok(Self {
                array: probe.get_type().unbind(),
                numpys: numpys.unbind(),
                ours: ours.unbind(),
            })
        })
    }

    /// The array's address, if it owns its data and that came from NumPy's own allocator.
    pub fn owned_data(&self, array: &Bound<'_, PyAny>) -> Option<usize> {
        if !cpython::is_a(array, self.array.bind(array.py())) {
            return None;
        }
        // SAFETY: it is an array, and `get` has checked the layout.
        let fields = unsafe { &*array.as_ptr().cast::<Fields>() };
        let is_known = [&self.numpys, &self.ours].iter().any(|it| it.as_ptr() == fields.handler);
        (is_known && fields.flags & OWNS_DATA != 0).then_some(fields.data)
    }

    /// Has the array's data freed through us from now on, if it is `owned_data`.
    pub fn adopt(&self, array: &Bound<'_, PyAny>) -> bool {
        let is_owner = self.owned_data(array).is_some();
        if is_owner {
            // SAFETY: the array holds one reference to its handler, and ours frees what NumPy's does.
            unsafe {
                let field = &raw mut (*array.as_ptr().cast::<Fields>()).handler;
                ffi::Py_DECREF(field.replace(self.ours.clone_ref(array.py()).into_ptr()));
            }
        }
        is_owner
    }
}

unsafe extern "C" fn free(context: usize, block: usize, bytes: usize) {
    // SAFETY: NumPy is done with the block, which came from the upstream handler.
    unsafe {
        if overlay::end(block).is_ok() {
            (UPSTREAM.wait().free)(context, block, bytes);
        }
    }
}

unsafe extern "C" fn realloc(context: usize, block: usize, bytes: usize) -> usize {
    let upstream = UPSTREAM.wait();
    // SAFETY: as in `free`. `realloc` itself might remap the overlay, or free it as it is.
    unsafe {
        let Some(old_bytes) = overlay::allocation_bytes(block) else {
            return (upstream.realloc)(context, block, bytes);
        };
        let moved = (upstream.malloc)(context, bytes);
        if moved != 0 {
            ptr::copy_nonoverlapping(block as *const u8, moved as *mut u8, bytes.min(old_bytes));
            free(context, block, old_bytes);
        }
        moved
    }
}
