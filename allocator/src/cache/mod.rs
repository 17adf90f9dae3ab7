//! One device's cache of blocks. It decides when a freed block is safe to hand out again.
//!
//! It reaches the device only through [`Source`], so it is tested without one.

mod arena;
mod holes;
mod policy;
mod stats;
#[cfg(test)]
mod tests;

use std::hash::{Hash, Hasher};

use rustc_hash::FxHashMap;
use vramreclaim_platform::cuda::stream::{GraphId, StreamHandle};

use arena::{Arena, BlockId};
pub use stats::{Gauge, Stats};

use crate::{Error, Result};

/// Torch's name for the memory of a capture.
pub type PoolId = (u64, u64);

/// This handle means another stream on every thread, so it orders nothing.
const PER_THREAD_STREAM: StreamHandle = 2;
/// More than any machine has, and far from overflowing.
const LARGEST_BLOCK: usize = 1 << 56;

/// The device, as the cache sees it.
pub trait Source {
    /// A point in a stream's work.
    type Fence;

    fn allocate_segment(&mut self, bytes: usize, is_last_try: bool) -> Result<usize>;
    /// Frees a segment, once the device has finished with it.
    fn free_segment(&mut self, address: usize);
    /// Waits for all work on the device. It would break a capture that is under way.
    fn synchronize(&mut self) -> Result<()>;
    /// Marks the work queued on `stream` so far, if it can.
    fn fence(&mut self, stream: StreamHandle) -> Option<Self::Fence>;
    fn has_passed(&mut self, fence: &Self::Fence) -> bool;
    /// The graph that `stream` is capturing into.
    fn capture(&mut self, stream: StreamHandle) -> Result<Option<GraphId>>;
    /// Whether the graph could still be launched.
    fn is_alive(&self, graph: GraphId) -> bool;
}

/// When a freed block may be handed out again.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reuse {
    /// After synchronising the device, as with `cudaFree`.
    AfterSynchronize,
    /// At once on its own stream, as with `cudaFreeAsync`.
    InStreamOrder,
}

/// Blocks that can stand in for each other. Each key has an arena.
#[derive(Clone, Copy, PartialEq, Eq)]
struct ArenaKey {
    graph: Option<GraphId>,
    /// The stream whose order makes reuse safe, if one does.
    stream: Option<StreamHandle>,
    is_small: bool,
}

impl Hash for ArenaKey {
    /// One word, since every allocation and every free looks up an arena.
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let stream = self.stream.unwrap_or(0) as u64;
        hasher.write_u64(stream ^ self.graph.unwrap_or(0) << 1 ^ u64::from(self.is_small));
    }
}

struct LiveBlock {
    key: ArenaKey,
    block: BlockId,
    bytes: usize,
    other_streams: Vec<StreamHandle>,
}

pub struct Cache<S: Source> {
    source: S,
    reuse: Reuse,
    arenas: FxHashMap<ArenaKey, Arena>,
    live: FxHashMap<usize, LiveBlock>,
    /// Freed, and reusable after the next synchronisation.
    pending: Vec<LiveBlock>,
    pending_bytes: usize,
    /// Freed, and reusable once other streams have passed these points.
    fenced: Vec<(LiveBlock, Vec<S::Fence>)>,
    /// The captures that torch says are under way. Their streams may not have allocated yet.
    torch_captures: Vec<PoolId>,
    /// The most bytes live, and the most reserved, since the last trim.
    peak_live: usize,
    peak_reserved: usize,
    pub stats: Stats,
}

impl<S: Source> Cache<S> {
    pub fn new(source: S, reuse: Reuse) -> Self {
        Self {
            source,
            reuse,
            arenas: FxHashMap::default(),
            live: FxHashMap::default(),
            pending: Vec::new(),
            pending_bytes: 0,
            fenced: Vec::new(),
            torch_captures: Vec::new(),
            peak_live: 0,
            peak_reserved: 0,
            stats: Stats::default(),
        }
    }

    pub fn allocate(&mut self, bytes: usize, stream: StreamHandle) -> Result<usize> {
        let bytes = bytes.clamp(1, LARGEST_BLOCK).next_multiple_of(policy::ALIGNMENT);
        let key = self.arena_key(bytes, stream)?;
        let is_overdue =
            !key.is_small && self.pending_bytes > policy::max_pending_bytes(self.peak_live);
        if is_overdue && self.may_synchronize(key) {
            self.synchronize()?;
        }
        let (block, address) = match self.place(key, bytes) {
            Some(placed) => placed,
            None => self.make_room(key, bytes)?,
        };
        let other_streams = Vec::new();
        self.live.insert(address, LiveBlock { key, block, bytes, other_streams });
        self.stats.blocks.raise(1);
        self.stats.allocated_bytes.raise(bytes);
        self.peak_live = self.peak_live.max(self.stats.allocated_bytes.current);
        Ok(address)
    }

    /// Frees a block that `stream` was the last to use. Returns whether it was one of ours.
    pub fn free(&mut self, address: usize, stream: StreamHandle) -> bool {
        let Some(mut live) = self.live.remove(&address) else { return false };
        self.stats.blocks.lower(1);
        self.stats.allocated_bytes.lower(live.bytes);
        live.note_use(stream);
        if live.key.stream.is_some() && live.other_streams.is_empty() {
            self.put_back(&live);
        } else if let Some(fences) = self.fences_for(&live) {
            self.fenced.push((live, fences));
        } else {
            self.pending_bytes += live.bytes;
            self.pending.push(live);
        }
        true
    }

    /// Notes that `stream` uses a block too. Returns whether it is one of ours.
    pub fn record_stream(&mut self, address: usize, stream: StreamHandle) -> bool {
        self.live.get_mut(&address).map(|live| live.note_use(stream)).is_some()
    }

    pub fn begin_capture(&mut self, pool: PoolId) {
        self.torch_captures.push(pool);
    }

    pub fn end_capture(&mut self, pool: PoolId) {
        self.torch_captures.retain(|&other| other != pool);
    }

    /// Gives back every segment that holds no live block and belongs to no live graph.
    pub fn trim(&mut self) -> Result<()> {
        if self.stats.segments.current > 0 {
            self.synchronize()?;
            self.shrink_to(0);
        }
        self.peak_live = self.stats.allocated_bytes.current;
        self.peak_reserved = self.stats.reserved_bytes.current;
        Ok(())
    }

    fn arena_key(&mut self, bytes: usize, stream: StreamHandle) -> Result<ArenaKey> {
        let graph = self.source.capture(stream)?;
        // A capture cannot synchronise. But if torch reports it, it calls `record_stream` too.
        let is_torch_capture = graph.is_some() && !self.torch_captures.is_empty();
        let is_ordered = self.reuse == Reuse::InStreamOrder || is_torch_capture;
        Ok(ArenaKey {
            graph,
            stream: (is_ordered && stream != PER_THREAD_STREAM).then_some(stream),
            is_small: bytes <= policy::LARGEST_SMALL_BLOCK,
        })
    }

    fn may_synchronize(&self, key: ArenaKey) -> bool {
        key.graph.is_none() && self.torch_captures.is_empty()
    }

    fn place(&mut self, key: ArenaKey, bytes: usize) -> Option<(BlockId, usize)> {
        let largest_segment = policy::largest_segment(bytes, self.peak_live);
        self.arenas.get_mut(&key)?.take(bytes, largest_segment)
    }

    #[cold]
    fn make_room(&mut self, key: ArenaKey, bytes: usize) -> Result<(BlockId, usize)> {
        self.collect_fenced();
        if self.may_synchronize(key) && self.pending_bytes >= policy::MIN_PENDING_BYTES {
            self.synchronize()?;
        }
        if let Some(placed) = self.place(key, bytes) {
            return Ok(placed);
        }

        let peak = self.peak_live.max(self.stats.allocated_bytes.current + bytes);
        let segment_bytes = policy::segment_bytes(bytes, peak);
        if self.may_synchronize(key) {
            let budget = policy::budget(peak).max(self.peak_reserved);
            self.shrink_to(budget.saturating_sub(segment_bytes));
        }
        match self.grow(key, bytes, segment_bytes, false) {
            Err(error) if error.is_exhaustion() => self.flush_and_retry(key, bytes),
            grown => grown,
        }
    }

    /// Empties the cache, takes any hole that fits, and else asks for as little as will do.
    fn flush_and_retry(&mut self, key: ArenaKey, bytes: usize) -> Result<(BlockId, usize)> {
        self.stats.retries += 1;
        if key.graph.is_none() {
            self.synchronize()?;
            self.shrink_to(0);
        }
        let arena = self.arenas.get_mut(&key);
        if let Some(placed) = arena.and_then(|arena| arena.take(bytes, usize::MAX)) {
            return Ok(placed);
        }
        let grown = self.grow(key, bytes, policy::segment_bytes(bytes, 0), true);
        self.stats.exhaustions += usize::from(grown.as_ref().is_err_and(Error::is_exhaustion));
        grown
    }

    fn grow(
        &mut self,
        key: ArenaKey,
        bytes: usize,
        segment_bytes: usize,
        is_last_try: bool,
    ) -> Result<(BlockId, usize)> {
        let address = self.source.allocate_segment(segment_bytes, is_last_try)?;
        self.stats.segments.raise(1);
        self.stats.reserved_bytes.raise(segment_bytes);
        self.peak_reserved = self.peak_reserved.max(self.stats.reserved_bytes.current);
        let arena = self.arenas.entry(key).or_default();
        arena.add_segment(address, segment_bytes);
        Ok(arena.take(bytes, segment_bytes).expect("a new segment holds its block"))
    }

    /// Gives back idle segments, smallest first, since a large one can serve more kinds of block.
    fn shrink_to(&mut self, reserved_bytes: usize) {
        if self.stats.reserved_bytes.current <= reserved_bytes {
            return;
        }
        let mut idle = Vec::new();
        for (&key, arena) in &self.arenas {
            if !key.graph.is_some_and(|graph| self.source.is_alive(graph)) {
                idle.extend(arena.idle_segments().map(|segment| (key, segment)));
            }
        }
        // A dead graph's segments go first: nothing will use them again.
        idle.sort_by_key(|(key, segment)| (key.graph.is_none(), segment.bytes));
        for (key, segment) in idle {
            if self.stats.reserved_bytes.current <= reserved_bytes {
                break;
            }
            self.arena(key).remove_segment(segment);
            self.source.free_segment(segment.address);
            self.stats.segments.lower(1);
            self.stats.reserved_bytes.lower(segment.bytes);
        }
        self.arenas.retain(|_, arena| !arena.is_empty());
    }

    /// Waits for the device, after which every freed block can be reused.
    fn synchronize(&mut self) -> Result<()> {
        self.source.synchronize()?;
        // That would have failed during a capture. Torch does not report the end of a failed one.
        self.torch_captures.clear();
        self.pending.extend(self.fenced.drain(..).map(|(live, _)| live));
        while let Some(live) = self.pending.pop() {
            self.put_back(&live);
        }
        self.pending_bytes = 0;
        Ok(())
    }

    fn fences_for(&mut self, live: &LiveBlock) -> Option<Vec<S::Fence>> {
        if live.key.stream.is_none() || live.key.graph.is_some() {
            return None;
        }
        live.other_streams.iter().map(|&stream| self.source.fence(stream)).collect()
    }

    fn collect_fenced(&mut self) {
        for (live, fences) in std::mem::take(&mut self.fenced) {
            if fences.iter().all(|fence| self.source.has_passed(fence)) {
                self.put_back(&live);
            } else {
                self.fenced.push((live, fences));
            }
        }
    }

    fn put_back(&mut self, live: &LiveBlock) {
        self.arena(live.key).put_back(live.block);
    }

    fn arena(&mut self, key: ArenaKey) -> &mut Arena {
        self.arenas.get_mut(&key).expect("an arena outlives its blocks")
    }
}

impl LiveBlock {
    fn note_use(&mut self, stream: StreamHandle) {
        let is_other = self.key.stream.is_some_and(|own| own != stream);
        if is_other && !self.other_streams.contains(&stream) {
            self.other_streams.push(stream);
        }
    }
}
