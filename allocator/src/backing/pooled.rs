//! A stream-ordered driver pool. It is our own, since JAX and TensorFlow tune the default.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Mutex;

use vramreclaim_platform::cuda::DeviceId;
use vramreclaim_platform::cuda::pool::Pool;

use super::{Backing, Result, Segment, SegmentRequest, Usage};

pub struct Pooled;

impl Backing for Pooled {
    fn take(&self, SegmentRequest { context, bytes, .. }: SegmentRequest<'_>) -> Result<Segment> {
        static POOLS: Mutex<BTreeMap<DeviceId, &Pool>> = Mutex::new(BTreeMap::new());
        let pool = match POOLS.lock()?.entry(context.device()) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => *slot.insert(Box::leak(Box::new(Pool::new(context)?))),
        };
        Ok(Segment::of(pool.allocate(context, bytes)?, Usage::split(bytes, 0)))
    }
}
