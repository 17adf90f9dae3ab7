//! A variant under our own cache, on every device: what `custom_malloc` and its hooks call.

use std::sync::{Mutex, MutexGuard, OnceLock, Weak};

use rustc_hash::FxHashMap;
use vramreclaim_platform::cuda::stream::{Capture, Event, GraphId, StreamHandle};
use vramreclaim_platform::cuda::{self, Context, DeviceId, device};

use crate::cache::{Cache, Reuse, Source, Stats};
use crate::error::require_parent;
use crate::ledger::{self, Owner};
use crate::request::{Request, Usage};
use crate::{Error, Result, Variant};

/// What `vramreclaim_statistics` reports for one device.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Statistics {
    pub cache: Stats,
    /// Where the reserved bytes are.
    pub usage: Usage,
}

pub(super) struct Device {
    variant: Variant,
    index: DeviceId,
    graphs: FxHashMap<GraphId, Weak<()>>,
}

impl Source for Device {
    type Fence = Event;

    fn allocate_segment(&mut self, bytes: usize, is_last_try: bool) -> Result<usize> {
        let request = Request { device: self.index, bytes, is_last_try, vram_limit: None };
        ledger::allocate(self.variant.stack(), Owner::Pluggable(self.variant), request)
    }

    fn free_segment(&mut self, address: usize) {
        // A segment that could not be released is kept, and a trim tries again.
        ledger::free(address).ok();
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(Context::enter_or_create(self.index)?.synchronize()?)
    }

    fn fence(&mut self, stream: StreamHandle) -> Option<Event> {
        // An event recorded in a capture would become part of the graph.
        let Ok(None) = Capture::on(stream) else { return None };
        Event::record(&Context::enter_or_create(self.index).ok()?, stream).ok()
    }

    fn has_passed(&mut self, fence: &Event) -> bool {
        Context::enter_or_create(self.index).is_ok_and(|context| fence.has_passed(&context))
    }

    #[inline]
    fn capture(&mut self, stream: StreamHandle) -> Result<Option<GraphId>> {
        let Some(capture) = Capture::on(stream)? else { return Ok(None) };
        if !self.graphs.contains_key(&capture.id) {
            self.graphs.retain(|_, graph| graph.strong_count() > 0);
            let watcher = capture.watch(&Context::enter_or_create(self.index)?)?;
            self.graphs.insert(capture.id, watcher);
        }
        Ok(Some(capture.id))
    }

    fn is_alive(&self, graph: GraphId) -> bool {
        self.graphs.get(&graph).is_some_and(|graph| graph.strong_count() > 0)
    }
}

type Shared = Mutex<Cache<Device>>;

pub struct Pluggable {
    pub variant: Variant,
    /// A lock for each device, so that a wait on one does not hold up the others.
    caches: OnceLock<Vec<Shared>>,
}

impl Pluggable {
    pub const fn new(variant: Variant) -> Self {
        Self { variant, caches: OnceLock::new() }
    }

    #[inline(always)]
    pub fn allocate(&self, bytes: usize, device: DeviceId, stream: StreamHandle) -> Result<usize> {
        self.cache(device)?.allocate(bytes, stream)
    }

    /// Ignores an address that is not ours, and finds one of ours on any device.
    #[inline(always)]
    pub fn free(&self, address: usize, device: DeviceId, stream: StreamHandle) -> Result<()> {
        let caches = self.started()?;
        for cache in caches.get(device as usize).into_iter().chain(caches) {
            if cache.lock()?.free(address, stream) {
                break;
            }
        }
        Ok(())
    }

    pub fn record_stream(&self, address: usize, stream: StreamHandle) -> Result<()> {
        for cache in self.started()? {
            if cache.lock()?.record_stream(address, stream) {
                break;
            }
        }
        Ok(())
    }

    /// Trims every device, even if one of them fails.
    pub fn trim(&self) -> Result<()> {
        let trimmed = self.started()?.iter().map(|cache| cache.lock()?.trim());
        let outcomes: Vec<_> = trimmed.collect();
        cuda::retry_releases()?;
        outcomes.into_iter().collect()
    }

    /// Never calls the driver. A device that has not been used has zeros.
    pub fn statistics(&self, device: DeviceId) -> Result<Statistics> {
        let mut cache = Stats::default();
        self.update_stats(device, |stats| cache = *stats)?;
        let mut usage = ledger::usage(|owner| owner == Owner::Pluggable(self.variant))?;
        Ok(Statistics { cache, usage: usage.remove(&device).unwrap_or_default() })
    }

    pub fn update_stats(&self, device: DeviceId, update: impl FnOnce(&mut Stats)) -> Result<()> {
        if let Some(cache) = self.started()?.get(device as usize) {
            update(&mut cache.lock()?.stats);
        }
        Ok(())
    }

    #[inline(always)]
    fn started(&self) -> Result<&[Shared]> {
        require_parent()?;
        Ok(self.caches.get().map_or(&[], Vec::as_slice))
    }

    #[inline(always)]
    pub(super) fn cache(&self, device: DeviceId) -> Result<MutexGuard<'_, Cache<Device>>> {
        let caches = match self.started()? {
            [] => self.start()?,
            caches => caches,
        };
        Ok(caches.get(device as usize).ok_or(Error::NoSuchDevice(device))?.lock()?)
    }

    #[cold]
    fn start(&self) -> Result<&[Shared]> {
        let variant = self.variant;
        variant.check_support()?;
        let reuse = match variant {
            Variant::Async => Reuse::InStreamOrder,
            Variant::Cpu | Variant::Managed | Variant::Spill => Reuse::AfterSynchronize,
        };
        let caches = (0..device::count()?).map(|index| {
            let device = Device { variant, index, graphs: FxHashMap::default() };
            Mutex::new(Cache::new(device, reuse))
        });
        Ok(self.caches.get_or_init(|| caches.collect()))
    }
}
