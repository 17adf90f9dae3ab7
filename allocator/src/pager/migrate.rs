//! Moves chunks, in both directions at once. A chunk's old memory is kept until its copy is done, so
//! a failure leaves every chunk whole on one side or the other.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use vramreclaim_platform::cuda::stream::{Event, Stream};
use vramreclaim_platform::cuda::{self, Context, DeviceId, device};

use super::chunk::{Chunk, Memory};
use super::host_pool::{HostChunk, host_room};
use super::plan::Plan;
use super::{GENERATION, Page, Side, Table, table};
use crate::{Error, Result};

/// Enough copies are queued in each direction to keep the bus busy while others are remapped.
const IN_FLIGHT: usize = 4;

/// What has moved, and what stopped the rest.
#[derive(Default)]
pub struct Migrated {
    pub to_host: Vec<Page>,
    pub to_vram: Vec<Page>,
    pub error: Option<Error>,
}

/// Carries out as much of `plan` as it can. `side` is what the chunks that leave VRAM become.
///
/// No other thread may launch work until it returns, and no graph may be under capture.
pub fn migrate(device: DeviceId, plan: &Plan, side: Side) -> Migrated {
    let mut migrated = Migrated::default();
    let mut run = || {
        // Another GPU may be reading this one's memory.
        device::in_use().try_for_each(|gpu| Context::enter_existing(gpu)?.synchronize())?;
        let (context, host_room) = (&Context::enter_existing(device)?, host_room());
        let (table, migrated) = (&mut *table()?, &mut migrated);
        let (out, back) = (CopyQueue::new(context), CopyQueue::new(context));
        let mut migration = Migration { context, table, host_room, out, back, migrated };
        let outcome = migration.run(plan, side);
        let settled = migration.settle();
        migration.table.pool.leave_room(migration.host_room);
        outcome.and(settled)
    };
    let outcome = run();
    GENERATION.fetch_add(1, Relaxed);
    migrated.error = migrated.error.or(outcome.err());
    migrated
}

struct Transfer {
    /// As it was before the move.
    page: Page,
    /// The copy's destination or its source. The VRAM is behind the page's own addresses.
    host: HostChunk,
    /// `None` if the copy may not have been queued.
    done: Option<Event>,
}

/// The copies in one direction, oldest first.
struct CopyQueue {
    stream: Stream,
    copies: VecDeque<Transfer>,
}

impl CopyQueue {
    fn new(context: &Context) -> Self {
        Self { stream: Stream::new(context).unwrap_or(Stream::LEGACY), copies: VecDeque::new() }
    }

    /// It keeps `host` whatever the outcome.
    fn push(
        &mut self,
        context: &Context,
        page: Page,
        host: HostChunk,
        queued: cuda::Result<()>,
    ) -> Result<()> {
        let done = queued.and_then(|()| Event::record(context, self.stream.handle));
        let error = done.as_ref().err().cloned();
        self.copies.push_back(Transfer { page, host, done: done.ok() });
        error.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Waits for the oldest copy.
    fn pop(&mut self) -> Result<Option<Transfer>> {
        self.copies.front().and_then(|copy| copy.done.as_ref()).map(Event::wait).transpose()?;
        Ok(self.copies.pop_front())
    }
}

struct Migration<'a> {
    context: &'a Context,
    table: &'a mut Table,
    host_room: usize,
    out: CopyQueue,
    back: CopyQueue,
    migrated: &'a mut Migrated,
}

impl Migration<'_> {
    fn run(&mut self, plan: &Plan, side: Side) -> Result<()> {
        let (mut out, mut back) = (plan.out.iter().peekable(), plan.back.iter().peekable());
        let mut vram_room = plan.vram_room;
        loop {
            // A shortage on one side may end when a copy to the other does, so it is not final.
            let mut shortage = None;
            while shortage.is_none()
                && self.out.copies.len() < IN_FLIGHT
                && let Some(&&page) = out.peek()
            {
                match self.table.pool.take(self.context, page.bytes, &mut self.host_room) {
                    Ok(host) => self.start_out(page, host).map(|()| _ = out.next())?,
                    Err(error) => shortage = Some(error),
                }
            }
            while self.back.copies.len() < IN_FLIGHT
                && let Some(&&page) = back.peek().filter(|page| page.bytes <= vram_room)
            {
                match Memory::vram(self.context, page.bytes) {
                    Err(Error::DeviceFull) => vram_room = 0,
                    vram => {
                        self.start_back(page, vram?)?;
                        vram_room -= page.bytes;
                        back.next();
                    }
                }
            }
            if self.out.copies.is_empty() && self.back.copies.is_empty() {
                self.migrated.error = shortage.or(back.peek().map(|_| Error::DeviceFull));
                return Ok(());
            }
            // A chunk that comes back is waited for only when there is nothing else to do.
            let is_leaving = !self.out.copies.is_empty();
            if is_leaving {
                vram_room += self.finish_out(side)?;
            }
            let oldest = self.back.copies.front().and_then(|copy| copy.done.as_ref());
            if oldest.is_some_and(|done| !is_leaving || done.has_passed(self.context)) {
                self.finish_back()?;
            }
        }
    }

    fn start_out(&mut self, page: Page, host: HostChunk) -> Result<()> {
        let source = chunk(self.table, page.address)?;
        if source.page != page {
            return Err(Error::PagesChanged);
        }
        let queued = self.out.stream.copy(&host.staging, source.ensure_mapped(self.context)?);
        self.out.push(self.context, page, host, queued)
    }

    fn finish_out(&mut self, side: Side) -> Result<usize> {
        let Some(Transfer { page, host, .. }) = self.out.pop()? else { return Ok(0) };
        chunk(self.table, page.address)?.swap(self.context, &mut Memory::Host(host), side)?;
        self.migrated.to_host.push(page);
        Ok(page.bytes)
    }

    /// The VRAM is mapped first and filled afterwards, which saves mapping it twice.
    fn start_back(&mut self, page: Page, mut memory: Memory) -> Result<()> {
        let target = chunk(self.table, page.address)?;
        if target.page != page || !page.is_on_host() {
            return Err(Error::PagesChanged);
        }
        target.swap(self.context, &mut memory, Side::Vram)?;
        let Memory::Host(host) = memory else { return Err(Error::PagesChanged) };
        let queued = self.back.stream.copy(target.ensure_mapped(self.context)?, &host.staging);
        self.back.push(self.context, page, host, queued)
    }

    fn finish_back(&mut self) -> Result<()> {
        if let Some(Transfer { page, host, .. }) = self.back.pop()? {
            self.table.pool.put(host);
            self.migrated.to_vram.push(page);
        }
        Ok(())
    }

    /// After a failure: completes each return whose copy can be vouched for, and undoes the others.
    fn settle(&mut self) -> Result<()> {
        let wait = |queue: &CopyQueue| queue.stream.synchronize().or(self.context.synchronize());
        // The device must have finished with a host chunk before that is freed.
        let (mut outcome, has_arrived) = (wait(&self.out).map_err(Error::from), wait(&self.back));
        for Transfer { page, host, done } in std::mem::take(&mut self.back.copies) {
            if done.is_some() && has_arrived.is_ok() {
                self.migrated.to_vram.push(page);
            } else {
                let target = chunk(self.table, page.address)?;
                outcome =
                    target.swap(self.context, &mut Memory::Host(host), page.side).and(outcome);
            }
        }
        outcome
    }
}

fn chunk(table: &mut Table, address: usize) -> Result<&mut Chunk> {
    table.chunks.get_mut(&address).ok_or(Error::PagesChanged)
}
