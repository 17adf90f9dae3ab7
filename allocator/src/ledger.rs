//! Every segment that this process has taken, found again by address.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use vramreclaim_platform::cuda::vmm::PAGE_BYTES;
use vramreclaim_platform::cuda::{self, Context, DeviceId};

use crate::backing::{Backing, Segment};
use crate::error::require_parent;
use crate::request::{Request, SegmentRequest, Usage};
use crate::{Error, Result, Variant, policy};

/// Who asked for a segment.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Owner {
    /// A framework's own cache.
    Framework,
    /// Our cache, under that variant.
    Pluggable(Variant),
    /// No cache: it holds data that was moved to the host.
    Offload,
}

struct Entry {
    device: DeviceId,
    owner: Owner,
    segment: Segment,
}

struct Ledger {
    live: BTreeMap<usize, Entry>,
    /// Freed, but the device could not be synchronised. `retry_releases` tries again.
    stranded: Vec<Entry>,
}

/// It is never held across a call to the driver.
fn ledger() -> Result<MutexGuard<'static, Ledger>> {
    static LEDGER: Mutex<Ledger> =
        Mutex::new(Ledger { live: BTreeMap::new(), stranded: Vec::new() });
    require_parent()?;
    Ok(LEDGER.lock()?)
}

/// Allocates a segment of host memory that `device` can use like its own.
pub fn allocate_on_host(device: DeviceId, bytes: usize) -> Result<usize> {
    allocate(policy::HOST, Owner::Offload, Request { device, bytes, ..Request::default() })
}

pub(crate) fn allocate(backing: &dyn Backing, owner: Owner, request: Request) -> Result<usize> {
    /// Two threads must not both take the last of the room.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let Request { device, is_last_try, vram_limit, .. } = request;
    let bytes =
        request.bytes.max(1).checked_next_multiple_of(PAGE_BYTES).ok_or(Error::DeviceFull)?;
    require_parent()?;
    let _turn = ONE_AT_A_TIME.lock()?;

    let held = usage(|owner| owner != Owner::Offload)?;
    let here = held.get(&device).copied().unwrap_or_default();
    let counted = here.vram_bytes + here.managed_bytes + request.vram_held_elsewhere;
    let segment = backing.take(SegmentRequest {
        context: &Context::enter_or_create(device)?,
        bytes,
        vram_share: 0,
        is_last_try,
        vram_limit,
        vram_allowance: vram_limit.map_or(usize::MAX, |limit| limit.saturating_sub(counted)),
        held: &held,
        pinned_bytes: host_bytes(),
    })?;
    let address = segment.address;
    ledger()?.live.insert(address, Entry { device, owner, segment });
    Ok(address)
}

/// Waits for the device, as `cudaFree` does, and frees the segment at `address`.
///
/// Returns whether there was one.
pub fn free(address: usize) -> Result<bool> {
    let entry = ledger()?.live.remove(&address);
    entry.map_or(Ok(false), |entry| release(entry).map(|()| true))
}

fn release(entry: Entry) -> Result<()> {
    let outcome = Context::enter_or_create(entry.device).and_then(|context| context.synchronize());
    if outcome.is_err() {
        ledger()?.stranded.push(entry);
    }
    Ok(outcome?)
}

/// Gives back the memory that could not be given back when it was freed.
pub fn retry_releases() -> Result<()> {
    let stranded = std::mem::take(&mut ledger()?.stranded);
    let outcomes: Vec<_> = stranded.into_iter().map(release).collect();
    cuda::retry_releases()?;
    outcomes.into_iter().collect()
}

pub fn contains(address: usize) -> Result<bool> {
    Ok(ledger()?.live.contains_key(&address))
}

/// What the chosen owners hold for each device.
pub fn usage(counts: impl Fn(Owner) -> bool) -> Result<BTreeMap<DeviceId, Usage>> {
    let mut usage = BTreeMap::<DeviceId, Usage>::new();
    for entry in ledger()?.live.values().filter(|entry| counts(entry.owner)) {
        *usage.entry(entry.device).or_default() += entry.segment.usage;
    }
    Ok(usage)
}

/// The host memory of all segments.
pub fn host_bytes() -> usize {
    usage(|_| true).unwrap_or_default().values().map(|usage| usage.host_bytes).sum()
}

/// Where the bytes of a range are, in the segment in which it starts. Other memory is in no count.
pub fn residency(range: Range<usize>) -> Usage {
    let Ok(ledger) = ledger() else { return Usage::default() };
    let Some((&start, entry)) = ledger.live.range(..=range.start).next_back() else {
        return Usage::default();
    };
    let Usage { vram_bytes, host_bytes, managed_bytes } = entry.segment.usage;
    let overlap =
        |from: usize, bytes| range.end.min(from + bytes).saturating_sub(range.start.max(from));
    Usage {
        vram_bytes: overlap(start, vram_bytes),
        host_bytes: overlap(start + vram_bytes, host_bytes),
        managed_bytes: overlap(start, managed_bytes),
    }
}
