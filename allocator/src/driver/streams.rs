//! Events and graph capture. A stream is the caller's own handle, trusted as the driver trusts it.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{self, CUstreamCaptureStatus};

use super::Context;
use crate::Result;
use crate::cache::{GraphId, Stream};

/// A point in a stream's work.
pub struct Event(usize);

impl Event {
    pub fn record(_: &Context, stream: Stream) -> Result<Self> {
        let mut handle = null_mut();
        let untimed = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the only pointer is to a local.
        unsafe { cuda!(cuEventCreate(&mut handle, untimed)) }?;
        let event = Self(handle as usize);
        // SAFETY: the event was just created.
        unsafe { cuda!(cuEventRecord(handle, stream as _)) }?;
        Ok(event)
    }

    pub fn has_passed(&self, _: &Context) -> bool {
        // SAFETY: the event lives as long as `self`.
        unsafe { cuda!(cuEventQuery(self.0 as _)) }.is_ok()
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the handle.
        unsafe { cuda!(cuEventDestroy_v2(self.0 as _)) }.ok();
    }
}

/// A graph that a stream is capturing into.
pub struct Capture {
    pub id: GraphId,
    graph: sys::CUgraph,
}

impl Capture {
    #[inline]
    pub fn on(stream: Stream) -> Result<Option<Self>> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // The legacy stream cannot be captured.
        if stream != 0 {
            // SAFETY: the only pointer is to a local.
            unsafe { cuda!(cuStreamIsCapturing(stream as _, &mut status)) }?;
        }
        match status {
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE => {
                let (mut id, mut graph) = (0, null_mut());
                // SAFETY: the pointers are to locals, or null where that is allowed.
                unsafe {
                    cuda!(cuStreamGetCaptureInfo_v2(
                        stream as _,
                        &mut status,
                        &mut id,
                        &mut graph,
                        null_mut(),
                        null_mut()
                    ))
                }?;
                Ok(Some(Self { id, graph }))
            }
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED => {
                Err(crate::Error::Driver {
                    call: "graph capture",
                    code: crate::Code::CAPTURE_INVALIDATED,
                })
            }
        }
    }

    /// A reference that dies once the graph, its instances and their launches are all gone.
    pub fn watch(&self, _: &Context) -> Result<Weak<()>> {
        unsafe extern "C" fn let_go(token: *mut c_void) {
            // SAFETY: the token came from `into_raw`, and this runs once.
            drop(unsafe { Arc::from_raw(token.cast::<()>()) });
        }
        let token = Arc::new(());
        let watcher = Arc::downgrade(&token);
        let token = Arc::into_raw(token).cast_mut().cast();
        let unsynchronized = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let hand_over = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        let mut object = null_mut();
        // SAFETY: the graph lives while it is captured. The token has one owner at each step:
        // this function, then the object, then the graph.
        unsafe {
            cuda!(cuUserObjectCreate(&mut object, token, Some(let_go), 1, unsynchronized))
                .inspect_err(|_| let_go(token))?;
            cuda!(cuGraphRetainUserObject(self.graph, object, 1, hand_over))
                .inspect_err(|_| drop(cuda!(cuUserObjectRelease(object, 1))))?;
        }
        Ok(watcher)
    }
}
