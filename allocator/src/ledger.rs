//! The ledger of segments: large pieces of memory from a backing, found again by address.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::sync::{Mutex, MutexGuard};

use crate::backing::{Placed, SegmentRequest, take_with_host_memory};
use crate::driver::{Context, DriverResources};
use crate::{Error, Result, Variant, require_parent};

/// Segments are multiples of the GPU's page.
pub const PAGE_BYTES: usize = 2 << 20;

#[derive(Debug, Clone, Copy, Default)]
pub struct Request {
    pub device: i32,
    pub bytes: usize,
    /// Whether the caller has nothing cached that it could free before asking again.
    pub is_last_try: bool,
    pub vram_limit: Option<usize>,
    /// VRAM that counts towards the limit and is not in this ledger.
    pub vram_held_elsewhere: usize,
}

/// Bytes by where they are.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Usage {
    pub vram_bytes: usize,
    pub host_bytes: usize,
    /// On either side: only the driver knows.
    pub managed_bytes: usize,
}

impl Usage {
    pub(crate) fn split(vram_bytes: usize, host_bytes: usize) -> Self {
        Self { vram_bytes, host_bytes, managed_bytes: 0 }
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            vram_bytes: sum.vram_bytes + part.vram_bytes,
            host_bytes: sum.host_bytes + part.host_bytes,
            managed_bytes: sum.managed_bytes + part.managed_bytes,
        })
    }
}

struct Segment {
    device: i32,
    usage: Usage,
    /// Whether a cache holds it, and so counts it among its reserved bytes.
    is_cached: bool,
    resources: DriverResources,
}

struct Ledger {
    live: BTreeMap<usize, Segment>,
    /// Freed, but the driver has not taken them back. `retry_releases` tries again.
    stranded: Vec<Segment>,
}

impl Ledger {
    fn usage(&self, counts: impl Fn(&&Segment) -> bool) -> Usage {
        self.live.values().filter(counts).map(|segment| segment.usage).sum()
    }
}

fn ledger() -> Result<MutexGuard<'static, Ledger>> {
    static LEDGER: Mutex<Ledger> =
        Mutex::new(Ledger { live: BTreeMap::new(), stranded: Vec::new() });
    require_parent()?;
    Ok(LEDGER.lock()?)
}

/// Allocates a segment for a cache. It is ready for use on any stream.
pub fn allocate(variant: Variant, request: Request) -> Result<usize> {
    take(request, true, |order, resources| variant.backing().take(order, resources))
}

/// Allocates a segment of host memory that `device` can use like its own.
pub fn allocate_on_host(device: i32, bytes: usize) -> Result<usize> {
    let request = Request { device, bytes, ..Request::default() };
    take(request, false, |order, resources| take_with_host_memory(order, resources, 0))
}

fn take(
    request: Request,
    is_cached: bool,
    backing: impl FnOnce(&SegmentRequest, &mut DriverResources) -> Result<Placed>,
) -> Result<usize> {
    let device = request.device;
    let bytes = request.bytes.max(1).checked_next_multiple_of(PAGE_BYTES);
    let bytes = bytes.ok_or(Error::DeviceFull)?;
    // Held throughout, so that two threads cannot both take the last of the room.
    let mut ledger = ledger()?;
    let context = &Context::enter(device)?;
    let order = SegmentRequest {
        request: Request { bytes, ..request },
        context,
        held_on_device: ledger.usage(|segment| segment.is_cached && segment.device == device),
        held_in_all: ledger.usage(|_| true),
        held_on: &|device| ledger.usage(|segment| segment.device == device),
    };
    let mut segment = Segment {
        device,
        usage: Usage::default(),
        is_cached,
        resources: DriverResources::default(),
    };
    match backing(&order, &mut segment.resources) {
        Ok((address, usage)) => {
            ledger.live.insert(address, Segment { usage, ..segment });
            Ok(address)
        }
        Err(error) => {
            if segment.resources.release(context).is_err() {
                ledger.stranded.push(segment);
            }
            Err(error)
        }
    }
}

/// Waits for the device, as `cudaFree` does, and frees the segment at `address`.
///
/// Returns whether there was one.
pub fn free(address: usize) -> Result<bool> {
    let Some(segment) = ledger()?.live.remove(&address) else {
        return Ok(false);
    };
    release(segment).map(|()| true)
}

fn release(mut segment: Segment) -> Result<()> {
    let outcome = Context::enter(segment.device).and_then(|context| {
        context.synchronize()?;
        segment.resources.release(&context)
    });
    if !segment.resources.is_empty() {
        ledger()?.stranded.push(segment);
    }
    outcome
}

/// Gives back the segments that the driver would not take when they were freed.
pub fn retry_releases() -> Result<()> {
    let stranded = std::mem::take(&mut ledger()?.stranded);
    let outcomes: Vec<_> = stranded.into_iter().map(release).collect();
    outcomes.into_iter().collect()
}

pub fn contains(address: usize) -> Result<bool> {
    Ok(ledger()?.live.contains_key(&address))
}

/// The host memory of all segments.
pub fn host_bytes() -> usize {
    ledger().map_or(0, |ledger| ledger.usage(|_| true).host_bytes)
}

/// How much of a range, which starts in a segment or in memory that is not ours, is host memory.
pub fn host_bytes_within(address: usize, bytes: usize) -> usize {
    let Ok(ledger) = ledger() else { return 0 };
    ledger.live.range(..=address).next_back().map_or(0, |(start, segment)| {
        // A segment's VRAM comes first.
        let host_start = start + segment.usage.vram_bytes;
        let host_end = host_start + segment.usage.host_bytes;
        host_end.min(address + bytes).saturating_sub(host_start.max(address))
    })
}

/// Where the bytes of the segments that caches hold for `device` are.
pub fn usage(device: i32) -> Result<Usage> {
    Ok(ledger()?.usage(|segment| segment.is_cached && segment.device == device))
}
