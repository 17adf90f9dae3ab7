//! Streams and events.

use crate::pointers::Out;
use crate::status::*;
use crate::streams::{Event, new_handle};

entry_points! {
    fn cuStreamCreate(machine, stream: Out<usize>, _flags: u32) {
        machine.current()?;
        stream.set(new_handle())?;
    }
    fn cuStreamDestroy_v2(machine, stream: usize) {
        machine.finish(Some(stream))?;
    }
    fn cuStreamSynchronize(machine, stream: usize) {
        machine.synchronize(Some(stream))?;
    }
    fn cuStreamWaitEvent(machine, _stream: usize, event: usize, _flags: u32) {
        let awaited = machine.streams.event(event)?.stream;
        machine.finish(Some(awaited))?;
    }
    fn cuEventCreate(machine, event: Out<usize>, _flags: u32) {
        machine.current()?;
        let created = new_handle();
        machine.streams.events.insert(created, Event::default());
        event.set(created)?;
    }
    fn cuEventDestroy_v2(machine, event: usize) {
        machine.streams.events.remove(&event).ok_or(INVALID_HANDLE)?;
    }
    fn cuEventRecord(machine, event: usize, stream: usize) {
        let gpu = machine.current()?;
        *machine.streams.event(event)? = Event { gpu, stream, recorded_at: new_handle() };
    }
    fn cuEventQuery(machine, event: usize) {
        machine.streams.check_unsafe_call()?;
        let event = *machine.streams.event(event)?;
        require(machine.streams.has_passed(event), NOT_READY)?;
    }
    fn cuEventSynchronize(machine, event: usize) {
        let awaited = machine.streams.event(event)?.stream;
        machine.synchronize(Some(awaited))?;
    }
}
