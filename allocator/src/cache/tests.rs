//! Random programs against a model of the device that knows which memory is still in use.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use fastrand::Rng;

use super::*;

const MIB: usize = 1 << 20;
const STREAMS: [StreamHandle; 3] = [0, 0x100, 0x200];
const CAPTURE_STREAM: StreamHandle = 0x300;

fn overlap(first: &Range<usize>, second: &Range<usize>) -> bool {
    first.start < second.end && second.start < first.end
}

#[derive(Default)]
struct Model {
    capacity: usize,
    segments: BTreeMap<usize, usize>,
    obtained: usize,
    waits: usize,
    /// Unfinished work, with the time it was queued.
    queued: Vec<(StreamHandle, usize, Range<usize>)>,
    clock: usize,
    capturing: Option<GraphId>,
    /// What each live graph touches when it is launched.
    graphs: BTreeMap<GraphId, Vec<Range<usize>>>,
}

impl Model {
    fn with_capacity(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    fn tick(&mut self) -> usize {
        self.clock += 1;
        self.clock
    }

    fn graph_holding(&self, range: &Range<usize>) -> Option<GraphId> {
        let mut graphs = self.graphs.iter();
        let found = graphs.find(|(_, used)| used.iter().any(|used| overlap(used, range)));
        found.map(|(&graph, _)| graph)
    }
}

impl Source for Model {
    type Fence = (StreamHandle, usize);

    fn allocate_segment(&mut self, bytes: usize, _: bool) -> Result<usize> {
        if self.segments.values().sum::<usize>() + bytes > self.capacity {
            return Err(Error::DeviceFull);
        }
        // Segments touch, so a merge across two of them would show.
        let last = self.segments.last_key_value();
        let address = last.map_or(2 * MIB, |(start, bytes)| start + bytes);
        self.segments.insert(address, bytes);
        self.obtained += 1;
        Ok(address)
    }

    fn free_segment(&mut self, address: usize) {
        self.synchronize().expect("no segment is freed during a capture");
        let bytes = self.segments.remove(&address).expect("a known segment");
        assert_eq!(self.graph_holding(&(address..address + bytes)), None);
    }

    fn synchronize(&mut self) -> Result<()> {
        if self.capturing.is_some() {
            return Err(Error::Unsupported("wait during a capture"));
        }
        self.waits += 1;
        self.queued.clear();
        Ok(())
    }

    fn fence(&mut self, stream: StreamHandle) -> Option<Self::Fence> {
        Some((stream, self.tick()))
    }

    fn has_passed(&mut self, &(stream, time): &Self::Fence) -> bool {
        !self.queued.iter().any(|work| work.0 == stream && work.1 < time)
    }

    fn capture(&mut self, stream: StreamHandle) -> Result<Option<GraphId>> {
        Ok(self.capturing.filter(|_| stream == CAPTURE_STREAM))
    }

    fn is_alive(&self, graph: GraphId) -> bool {
        self.graphs.contains_key(&graph)
    }
}

struct Program {
    cache: Cache<Model>,
    random: Rng,
    live: Vec<(Range<usize>, StreamHandle)>,
}

impl Program {
    fn any_stream(&mut self) -> StreamHandle {
        self.random.choice(STREAMS).unwrap()
    }

    fn queue_work(&mut self, stream: StreamHandle, range: Range<usize>) {
        let time = self.cache.source.tick();
        self.cache.source.queued.push((stream, time, range));
    }

    fn allocate(&mut self) {
        let graph = self.cache.source.capturing.filter(|_| self.random.bool());
        let stream = graph.map_or(self.any_stream(), |_| CAPTURE_STREAM);
        let magnitude = self.random.u32(4..27);
        let bytes = self.random.usize(1..1 << magnitude);
        let address = match self.cache.allocate(bytes, stream) {
            Ok(address) => address,
            Err(error) => {
                let model = &self.cache.source;
                let reserved = model.segments.values().sum::<usize>();
                assert!(reserved + bytes + 20 * MIB > model.capacity, "{error}");
                return;
            }
        };
        let (range, model) = (address..address + bytes, &mut self.cache.source);
        let (start, length) = model.segments.range(..=address).next_back().unwrap();
        assert!(range.end <= start + length && address.is_multiple_of(512));
        assert!(!self.live.iter().any(|(other, _)| overlap(other, &range)));
        assert!(model.graph_holding(&range).is_none_or(|owner| Some(owner) == graph));
        for (user, ..) in model.queued.iter().filter(|work| overlap(&work.2, &range)) {
            assert_eq!((self.cache.reuse, *user), (Reuse::InStreamOrder, stream));
        }
        match graph {
            Some(graph) => model.graphs.get_mut(&graph).unwrap().push(range.clone()),
            None => self.queue_work(stream, range.clone()),
        }
        self.live.push((range, stream));
    }

    fn free(&mut self, index: usize) {
        let (range, stream) = self.live.swap_remove(index);
        assert!(self.cache.free(range.start, stream));
        assert!(!self.cache.free(range.start, stream), "a second free is ignored");
    }

    fn use_on_another_stream(&mut self, index: usize) {
        let (range, stream) = (self.live[index].0.clone(), self.any_stream());
        // Only a stream-ordered cache needs to be told.
        if self.cache.reuse == Reuse::InStreamOrder || self.live[index].1 == CAPTURE_STREAM {
            assert!(self.cache.record_stream(range.start, stream));
        }
        self.queue_work(stream, range);
    }

    fn toggle_capture(&mut self) {
        if let Some(graph) = self.cache.source.capturing.take() {
            return self.cache.end_capture((graph, 0));
        }
        let graph = self.cache.source.tick() as GraphId;
        self.cache.source.capturing = Some(graph);
        self.cache.source.graphs.insert(graph, Vec::new());
        self.cache.begin_capture((graph, 0));
    }

    fn step(&mut self) {
        let is_capturing = self.cache.source.capturing.is_some();
        let block = self.random.choice(0..self.live.len());
        match (self.random.u32(..100), block) {
            (0..40, Some(block)) => self.free(block),
            (40..48, Some(block)) => self.use_on_another_stream(block),
            (48..52, _) => {
                let finished = self.any_stream();
                self.cache.source.queued.retain(|work| work.0 != finished);
            }
            (52..54, _) => self.toggle_capture(),
            (54..57, _) if !is_capturing => drop(self.cache.source.graphs.pop_first()),
            (57, _) if !is_capturing => self.cache.trim().unwrap(),
            _ => self.allocate(),
        }
    }

    fn check_invariants(&self) {
        let cache = &self.cache;
        let totals: Vec<_> = cache.arenas.values().map(Arena::check_invariants).collect();
        let reserved: usize = totals.iter().map(|total| total.0).sum();
        let in_holes: usize = totals.iter().map(|total| total.1).sum();
        let fenced: usize = cache.fenced.iter().map(|(live, _)| live.bytes).sum();
        let taken = cache.stats.allocated_bytes.current + cache.pending_bytes + fenced;
        assert_eq!(reserved, in_holes + taken);
        assert_eq!(reserved, cache.stats.reserved_bytes.current);
        assert_eq!(reserved, cache.source.segments.values().sum());
        assert_eq!(cache.stats.blocks.current, self.live.len());
    }
}

#[test]
fn random_programs_never_get_memory_that_is_in_use() {
    for seed in 0..60 {
        let reuse = [Reuse::AfterSynchronize, Reuse::InStreamOrder][seed % 2];
        let capacity = [128 * MIB, 512 * MIB, usize::MAX / 2][seed % 3];
        println!("seed {seed}");
        let mut program = Program {
            cache: Cache::new(Model::with_capacity(capacity), reuse),
            random: Rng::with_seed(seed as u64),
            live: Vec::new(),
        };
        for _ in 0..1500 {
            program.step();
            program.check_invariants();
        }

        while !program.live.is_empty() {
            program.free(0);
        }
        program.cache.source.capturing = None;
        program.cache.source.graphs.clear();
        program.cache.trim().unwrap();
        assert!(program.cache.source.segments.is_empty() && program.cache.arenas.is_empty());
    }
}

fn roomy(reuse: Reuse) -> Cache<Model> {
    Cache::new(Model::with_capacity(usize::MAX / 2), reuse)
}

#[test]
fn a_repeated_step_stops_calling_the_driver() {
    for reuse in [Reuse::AfterSynchronize, Reuse::InStreamOrder] {
        let mut cache = roomy(reuse);
        let mut run_steps = |count| {
            for _ in 0..count {
                let sizes = [4096, 3 * MIB, 50 * MIB, 100, 17 * MIB, MIB];
                for address in sizes.map(|bytes| cache.allocate(bytes, 0).unwrap()) {
                    cache.free(address, 0);
                }
            }
            cache.source.obtained
        };
        assert_eq!(run_steps(20), run_steps(100));
    }
}

#[test]
fn one_wait_serves_many_small_blocks() {
    let mut cache = roomy(Reuse::AfterSynchronize);
    for _ in 0..100_000 {
        let address = cache.allocate(4096, 0).unwrap();
        cache.free(address, 0);
    }
    assert!(cache.source.waits < 100 && cache.stats.reserved_bytes.peak <= 10 * MIB);
}

#[test]
fn growing_tensors_do_not_pile_up() {
    let mut cache = roomy(Reuse::InStreamOrder);
    for size in 100..200 {
        let address = cache.allocate(size * 4 * MIB, 0).unwrap();
        cache.allocate(2 * MIB, 0).unwrap();
        cache.free(address, 0);
    }
    let Stats { reserved_bytes, allocated_bytes, .. } = cache.stats;
    assert!(reserved_bytes.peak * 5 <= allocated_bytes.peak * 6);
}

#[test]
fn a_capture_reuses_blocks_only_if_other_streams_are_reported() {
    for (is_torch_capture, expected) in [(true, 1), (false, 10)] {
        let mut cache = roomy(Reuse::AfterSynchronize);
        cache.source.capturing = Some(1);
        if is_torch_capture {
            cache.begin_capture((1, 0));
        }
        let addresses = (0..10).map(|_| {
            let address = cache.allocate(16 * MIB, CAPTURE_STREAM).unwrap();
            cache.free(address, CAPTURE_STREAM);
            address
        });
        assert_eq!(addresses.collect::<HashSet<_>>().len(), expected);
    }
}
