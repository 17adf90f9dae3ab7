//! Numbers objects and finds their referents through `tp_traverse`, as the collector does.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::{mem, ptr};

use pyo3::exceptions::PyMemoryError;
use pyo3::ffi;
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::index::AddressIndex;
use super::{Node, Pattern};

/// How many objects ahead to ask the processor for. The walk is bound by cache misses.
const LOOKAHEAD: usize = 32;
const STRIDE: usize = 256;
const GC_HEADER_BYTES: usize = 16;

/// Says which pattern an object matched; zero if none did.
pub type Tag = u8;
type Pointer = *mut ffi::PyObject;

#[derive(Clone, Copy)]
struct Class {
    traverse: Option<ffi::traverseproc>,
    /// Set where only some instances may be traversed, as with `type`.
    is_gc: Option<ffi::inquiry>,
    tag: Tag,
}

impl Class {
    /// Where the object is indexed; `None` for a leaf, which can neither hold nor be a buffer.
    #[inline]
    fn key(self, object: Pointer) -> Option<usize> {
        match (self.traverse, self.tag) {
            (Some(_), _) => Some(object.addr()),
            // Offset as if it had a collector's header too, which keeps neighbours a granule apart.
            (None, 1..) => Some(object.addr() + GC_HEADER_BYTES),
            (None, 0) => None,
        }
    }
}

struct Located {
    object: Pointer,
    position: usize,
    tag: Tag,
}

/// The objects seen so far, numbered in order of discovery, with a strong reference to each.
pub struct Objects<'py> {
    py: Python<'py>,
    list: Vec<Bound<'py, PyAny>>,
    tags: Vec<Tag>,
    index: AddressIndex,
    patterns: Vec<(Pattern<'py>, Tag)>,
    classes: FxHashMap<usize, Class>,
    /// Keeps the addresses in `classes` from being reused.
    types: Vec<Bound<'py, PyAny>>,
    referents: Vec<Pointer>,
}

impl<'py> Objects<'py> {
    pub fn new(py: Python<'py>, patterns: Vec<(Pattern<'py>, Tag)>) -> Self {
        let (list, tags, types, referents) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (index, classes) = (AddressIndex::default(), FxHashMap::default());
        Self { py, list, tags, index, patterns, classes, types, referents }
    }

    pub fn py(&self) -> Python<'py> {
        self.py
    }

    pub fn len(&self) -> usize {
        self.list.len()
    }

    pub fn tags(&self) -> &[Tag] {
        &self.tags
    }

    pub fn index_bytes(&self) -> usize {
        self.index.bytes()
    }

    pub fn get(&self, node: Node) -> &Bound<'py, PyAny> {
        &self.list[node as usize]
    }

    pub fn find(&self, object: &Bound<'py, PyAny>) -> Option<Node> {
        let class = self.classes.get(&object.get_type_ptr().addr())?;
        self.index.get(class.key(object.as_ptr())?)
    }

    pub fn intern(&mut self, object: &Bound<'py, PyAny>) -> Option<Node> {
        // SAFETY: a `Bound` keeps its object alive.
        unsafe { self.intern_pointer(object.as_ptr()) }
    }

    /// Numbers the referents of `nodes`, and calls `emit(Some(referent))` for each and `emit(None)`
    /// after each node's last. `emit` is `Send` so that it cannot hold a Python token and run code.
    pub fn traverse(
        &mut self,
        nodes: Range<usize>,
        dead_ends: &[usize],
        room: usize,
        mut emit: impl FnMut(Option<Node>) + Send,
    ) -> PyResult<()> {
        self.gather(nodes, dead_ends, room)?;
        let referents = mem::take(&mut self.referents);
        let mut located = Vec::with_capacity(STRIDE);
        // Several passes, so that each fetches what the next will read, and none waits.
        for (stride, first) in referents.chunks(STRIDE).zip((0..).step_by(STRIDE)) {
            for (&referent, at) in stride.iter().zip(first..) {
                prefetch(referents.get(at + LOOKAHEAD).copied());
                if referent.is_null() {
                    located.push(None)
                } else {
                    // SAFETY: its referrer is in `list`, and no Python code has run since `gather`.
                    located.extend(unsafe { self.locate(referent) }.map(Some))
                }
            }
            for found in located.iter().flatten() {
                prefetch(Some(self.index.nodes_near(found.position).cast_mut().cast()));
            }
            for found in located.drain(..) {
                // SAFETY: as above.
                emit(found.map(|found| unsafe { self.number(found) }));
            }
        }
        self.referents = referents;
        Ok(())
    }

    /// Numbers the objects in `everything`, a list, that have no number yet.
    ///
    /// Tuples are left to be reached through their holders: a thread may be paused in the middle
    /// of building one, and would fail if it woke to find a second reference to it.
    pub fn intern_rest(&mut self, everything: &Bound<'py, pyo3::types::PyList>, skipped: &[Tag]) {
        for at in 0..everything.len() {
            // SAFETY: `at` is in range, and the list keeps the item alive as no Python code runs.
            unsafe {
                let object = ffi::PyList_GetItem(everything.as_ptr(), at as ffi::Py_ssize_t);
                if !self.index.contains(object.addr())
                    && ffi::PyTuple_CheckExact(object) == 0
                    && !skipped.contains(&self.class_of(object).tag)
                {
                    self.intern_pointer(object);
                }
            }
        }
    }

    /// Fills `referents` with those of each node, followed by a null. `dead_ends`, which is
    /// sorted, have none.
    fn gather(&mut self, nodes: Range<usize>, dead_ends: &[usize], room: usize) -> PyResult<()> {
        let mut sink = Referents { referents: mem::take(&mut self.referents), room };
        sink.referents.clear();
        for node in nodes {
            prefetch(self.list.get(node + LOOKAHEAD).map(Bound::as_ptr));
            let object = self.list[node].as_ptr();
            // SAFETY: `list` keeps the object alive. Its slots are called as the collector calls
            // them, and `visit` is given the `Referents` it expects.
            let failed = dead_ends.binary_search(&node).is_err()
                && unsafe {
                    let class = self.class_of(object);
                    let traverse = class
                        .traverse
                        .filter(|_| class.is_gc.is_none_or(|is_gc| is_gc(object) != 0));
                    traverse.is_some_and(|traverse| {
                        traverse(object, visit, (&raw mut sink).cast()) != 0
                    })
                };
            if failed && sink.referents.len() >= room {
                return Err(PyMemoryError::new_err(()));
            }
            sink.referents.push(ptr::null_mut());
        }
        self.referents = sink.referents;
        Ok(())
    }

    /// # Safety
    /// `object` must be alive.
    unsafe fn intern_pointer(&mut self, object: Pointer) -> Option<Node> {
        // SAFETY: the caller vouches for `object`.
        unsafe { self.locate(object).map(|found| self.number(found)) }
    }

    /// # Safety
    /// `object` must be alive.
    #[inline(always)]
    unsafe fn locate(&mut self, object: Pointer) -> Option<Located> {
        // SAFETY: the caller vouches for `object`.
        let class = unsafe { self.class_of(object) };
        let position = self.index.position(class.key(object)?);
        prefetch(Some(ptr::from_ref(self.index.page(position)).cast_mut().cast()));
        Some(Located { object, position, tag: class.tag })
    }

    /// # Safety
    /// The object must still be alive.
    #[inline(always)]
    unsafe fn number(&mut self, Located { object, position, tag }: Located) -> Node {
        let next = self.list.len() as Node;
        let node = self.index.get_or_insert(position, next);
        if node == next {
            // SAFETY: the caller vouches for `object`; this takes a reference of our own.
            self.list.push(unsafe { Bound::from_borrowed_ptr(self.py, object) });
            self.tags.push(tag);
        }
        node
    }

    /// # Safety
    /// `object` must be alive.
    #[inline]
    unsafe fn class_of(&mut self, object: Pointer) -> Class {
        // SAFETY: a live object has a live type.
        unsafe {
            let ty = ffi::Py_TYPE(object);
            self.classes.get(&ty.addr()).copied().unwrap_or_else(|| self.classify(ty))
        }
    }

    /// # Safety
    /// `ty` must be alive.
    #[cold]
    unsafe fn classify(&mut self, ty: *mut ffi::PyTypeObject) -> Class {
        // SAFETY: these calls only read live types, and run no Python code. Each slot is
        // converted to the signature that CPython gives it.
        unsafe {
            let traverse_of = |ty| ffi::PyType_GetSlot(ty, ffi::Py_tp_traverse);
            let matched = self.patterns.iter().find(|(pattern, _)| match pattern {
                Pattern::Subclass(base) => ffi::PyType_IsSubtype(ty, base.as_type_ptr()) != 0,
                Pattern::Sibling(other) => {
                    !traverse_of(ty).is_null()
                        && traverse_of(ty) == traverse_of(other.as_type_ptr())
                }
            });
            let traverse =
                mem::transmute::<*mut c_void, Option<ffi::traverseproc>>(traverse_of(ty));
            let class = Class {
                traverse: traverse.filter(|_| ffi::PyType_IS_GC(ty) != 0),
                is_gc: mem::transmute::<*mut c_void, Option<ffi::inquiry>>(ffi::PyType_GetSlot(
                    ty,
                    ffi::Py_tp_is_gc,
                )),
                tag: matched.map_or(0, |pattern| pattern.1),
            };
            self.types.push(Bound::from_borrowed_ptr(self.py, ty.cast()));
            self.classes.insert(ty.addr(), class);
            class
        }
    }

    pub fn shrink(&mut self) {
        self.referents = Vec::new();
    }
}

impl Drop for Objects<'_> {
    fn drop(&mut self) {
        // Last found, first dropped: an object that an interrupted walk had yet to inspect may
        // belong to C++, and must be let go before its owner is.
        while let Some(object) = self.list.pop() {
            prefetch(self.list.get(self.list.len().wrapping_sub(LOOKAHEAD)).map(Bound::as_ptr));
            drop(object);
        }
    }
}

struct Referents {
    referents: Vec<Pointer>,
    room: usize,
}

unsafe extern "C" fn visit(object: Pointer, sink: *mut c_void) -> c_int {
    // SAFETY: `gather` passes its `Referents`, which nothing else touches during the traversal.
    let sink = unsafe { &mut *sink.cast::<Referents>() };
    if sink.referents.len() >= sink.room {
        return -1;
    }
    if !object.is_null() {
        sink.referents.push(object);
    }
    0
}

#[inline]
fn prefetch(object: Option<Pointer>) {
    #[cfg(target_arch = "x86_64")]
    if let Some(object) = object {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch is a hint, and cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(object.cast()) };
    }
}

/// How many of the object's references, as the collector sees them, are to `addresses`.
pub fn count_referents(object: &Bound<'_, PyAny>, addresses: &FxHashSet<usize>) -> usize {
    let mut objects = Objects::new(object.py(), Vec::new());
    objects.intern(object);
    objects.gather(0..objects.len(), &[], usize::MAX).map_or(0, |()| {
        objects.referents.iter().filter(|referent| addresses.contains(&referent.addr())).count()
    })
}
