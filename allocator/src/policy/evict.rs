//! `fit`: when VRAM is short, asks the evictor for room, and only then overflows to the host.

use std::sync::OnceLock;

use vramreclaim_platform::cuda::{Context, DeviceId, memory};

use super::spill::native_reserve;
use super::{Backing, Error, Result, Segment, SegmentRequest};
use crate::pager;

pub struct Shortage {
    pub device: DeviceId,
    pub bytes: usize,
    /// If not, a refusal makes the framework free its cache and ask again.
    pub is_last_try: bool,
}

/// Returns the VRAM that it has freed. It is called on any thread, under the framework's lock.
pub static EVICTOR: OnceLock<fn(&Shortage) -> usize> = OnceLock::new();

/// The VRAM that segments may still take, and the most that they could take in all.
pub fn vram_room(
    context: &Context,
    limit: Option<usize>,
    allowance: usize,
) -> Result<(usize, usize)> {
    let (free, total) = memory::free_and_total(context)?;
    let room = free.saturating_sub(native_reserve(total)).min(allowance);
    Ok((room, limit.unwrap_or(total).min(total)))
}

pub struct Evict<B>(pub B);

impl<B: Backing> Backing for Evict<B> {
    fn take(&self, request: SegmentRequest<'_>) -> Result<Segment> {
        let SegmentRequest { context, bytes, is_last_try, vram_limit, vram_held, .. } = request;
        let room_after = |freed: usize| {
            let allowance = vram_limit.map(|limit| (limit + freed).saturating_sub(vram_held));
            Result::Ok(vram_room(context, vram_limit, allowance.unwrap_or(usize::MAX))?.0)
        };
        let mut room = room_after(0)?;
        if room < bytes {
            // Whether old memory goes to the host or the new does, it takes as much.
            let host_room = pager::room_on_host();
            if bytes - room > host_room {
                return Err(Error::HostFull { room: host_room });
            }
            let excess = vram_limit.map_or(0, |limit| vram_held.saturating_sub(limit));
            let shortage =
                Shortage { device: context.device(), bytes: bytes - room + excess, is_last_try };
            room = room_after(EVICTOR.get().map_or(0, |evict| evict(&shortage)))?;
            if room < bytes && !is_last_try {
                return Err(Error::DeviceFull);
            }
        }
        self.0.take(SegmentRequest { vram_share: room.min(bytes), ..request })
    }
}
