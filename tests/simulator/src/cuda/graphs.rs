//! Graph capture, and the objects that live as long as a graph.

use crate::pointers::Out;
use crate::status::*;
use crate::streams::{CAPTURE_MODE, Capture, UserObject, new_handle};

fn capture_status(capture: Option<&Capture>) -> u32 {
    capture.map_or(0, |capture| 1 + u32::from(capture.invalidated))
}

entry_points! {
    fn cuThreadExchangeStreamCaptureMode(_machine, mode: Out<u32>) {
        CAPTURE_MODE.set(mode.replace(CAPTURE_MODE.get())?);
    }
    fn cuStreamBeginCapture_v2(machine, stream: usize, _mode: u32) {
        require(stream != 0, CAPTURE_UNSUPPORTED)?;
        let capture = Capture { gpu: machine.current()?, graph: new_handle(), invalidated: false };
        machine.streams.captures.insert(stream, capture);
    }
    fn cuStreamEndCapture(machine, stream: usize, graph: Out<usize>) {
        let capture = machine.streams.captures.remove(&stream).ok_or(INVALID_VALUE)?;
        if capture.invalidated {
            machine.streams.destroy_graph(capture.graph);
            return Err(CAPTURE_INVALIDATED);
        }
        graph.set(capture.graph)?;
    }
    fn cuStreamIsCapturing(machine, stream: usize, status: Out<u32>) {
        status.set(capture_status(machine.streams.captures.get(&stream)))?;
    }
    fn cuStreamGetCaptureInfo_v2(machine, stream: usize, status: Out<u32>, id: Out<usize>, graph: Out<usize>, _nodes: usize, _count: usize) {
        let capture = machine.streams.captures.get(&stream);
        status.set(capture_status(capture))?;
        if let Some(capture) = capture {
            id.set_if_wanted(capture.graph);
            graph.set_if_wanted(capture.graph);
        }
    }
    fn cuGraphDestroy(machine, graph: usize) {
        machine.streams.destroy_graph(graph);
    }
    fn cuUserObjectCreate(machine, object: Out<usize>, data: usize, destroy: extern "C" fn(usize), _references: u32, _flags: u32) {
        let created = new_handle();
        machine.streams.user_objects.insert(created, UserObject { data, destroy, graph: None });
        object.set(created)?;
    }
    fn cuUserObjectRelease(machine, object: usize, _count: u32) {
        let object = machine.streams.user_objects.remove(&object).ok_or(INVALID_VALUE)?;
        (object.destroy)(object.data);
    }
    fn cuGraphRetainUserObject(machine, graph: usize, object: usize, _count: u32, _flags: u32) {
        machine.streams.user_objects.get_mut(&object).ok_or(INVALID_VALUE)?.graph = Some(graph);
    }
}
