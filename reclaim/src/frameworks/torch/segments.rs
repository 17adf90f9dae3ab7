//! What torch's cache has carved from the driver. A segment goes back only when it is empty.

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use vramreclaim_allocator::ledger;

use super::allocator::{Backend, backend};
use super::started_cuda;
use crate::base::{Amounts, MIB, Place, to_python};
use crate::heap::{Buffer, Node};
use crate::report::Item;
use crate::survey::{Hazards, Survey};
use crate::traits::Usage;

/// Torch's defaults for cuBLAS (Hopper and later; earlier; deterministic mode) and cuBLASLt.
const WORKSPACE_BYTES: [u64; 4] = [32 * MIB, 8 * MIB + 128 * 1024, 128 * 1024, MIB];
/// An expandable segment is unmapped in pages of at most this size.
const PAGE_BYTES: u64 = 20 * MIB;
/// Below this, the new segment that a survivor needs may be as large as the old.
const WORTH_COMPACTING_BYTES: u64 = 24 * MIB;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Segment {
    pub device: u32,
    pub address: usize,
    pub total_size: u64,
    pub stream: usize,
    pub is_expandable: bool,
    segment_pool_id: (u64, u64),
    pub blocks: Vec<Block>,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Block {
    pub address: usize,
    pub size: u64,
    pub requested_size: u64,
    state: String,
}

impl Segment {
    /// Of a CUDA graph or a `MemPool`.
    pub fn is_private(&self) -> bool {
        self.segment_pool_id != (0, 0)
    }

    pub fn live_bytes(&self) -> u64 {
        self.blocks.iter().filter(|block| block.is_allocated()).map(|block| block.size).sum()
    }
}

impl Block {
    /// Not one that waits for another stream.
    pub fn is_free(&self) -> bool {
        self.state == "inactive"
    }

    pub fn is_allocated(&self) -> bool {
        self.state == "active_allocated"
    }
}

/// `None` if torch has not started, or is not using its own cache.
pub fn segments(py: Python<'_>) -> PyResult<Option<Vec<Segment>>> {
    match started_cuda(py)? {
        Some(cuda) if backend(py)? == Backend::Native => {
            cuda.call_method0("memory_snapshot")?.extract().map(Some)
        }
        _ => Ok(None),
    }
}

/// Tells the ledger of the segments that torch took by itself, which count towards a limit.
pub fn register_foreign(py: Python<'_>) -> PyResult<()> {
    let held = segments(py)?.into_iter().flatten();
    let ranges = held.map(|it| (it.device, it.address..it.address + it.total_size as usize));
    ledger::set_foreign(ranges).map_err(to_python)
}

/// Under `use_allocator`, torch counts host memory as the GPU's. This puts it under the host.
pub fn move_host_share(py: Python<'_>, usages: &mut Vec<Usage>) -> PyResult<()> {
    if ledger::host_bytes() == 0 {
        return Ok(());
    }
    let mut host = Usage { place: Place::Host, live_bytes: 0, cached_bytes: 0 };
    for segment in segments(py)?.unwrap_or_default() {
        let place = Place::Gpu(segment.device);
        let Some(gpu) = usages.iter_mut().find(|usage| usage.place == place) else { continue };
        for block in &segment.blocks {
            let bytes = host_share(block.address, block.size);
            let (from, to) = if block.is_allocated() {
                (&mut gpu.live_bytes, &mut host.live_bytes)
            } else {
                (&mut gpu.cached_bytes, &mut host.cached_bytes)
            };
            (*from, *to) = (from.saturating_sub(bytes), *to + bytes);
        }
    }
    usages.push(host);
    Ok(())
}

pub fn host_share(address: usize, bytes: u64) -> u64 {
    ledger::residency(address..address + bytes as usize).host_bytes as u64
}

/// The segments that a few small blocks keep from going back to the driver.
pub fn sparse(py: Python<'_>) -> PyResult<Vec<Segment>> {
    // An expandable segment gives back its free pages anyway, and a private pool is not ours.
    let is_ordinary = |segment: &Segment| !segment.is_expandable && !segment.is_private();
    let is_sparse = |segment: &Segment| {
        segment.total_size - segment.live_bytes()
            >= WORTH_COMPACTING_BYTES.max(segment.live_bytes())
    };
    Ok(segments(py)?.into_iter().flatten().filter(is_ordinary).filter(is_sparse).collect())
}

fn storages<'a>(survey: &'a Survey<'_>) -> impl Iterator<Item = (Node, Buffer)> + 'a {
    survey.heap.buffers().filter(|&(node, _)| survey.heap.is(node, super::STORAGE))
}

/// The storages that the walk found, by address.
pub struct Storages(FxHashMap<usize, Node>);

impl Storages {
    pub fn of(survey: &Survey<'_>) -> Self {
        Self(storages(survey).map(|(node, buffer)| (buffer.address, node)).collect())
    }

    pub fn at(&self, block: &Block) -> Option<Node> {
        self.0.get(&block.address).copied()
    }

    /// Torch does not label its workspaces, so they are known by their size.
    pub fn is_workspace(&self, block: &Block) -> bool {
        self.at(block).is_none() && WORKSPACE_BYTES.contains(&block.requested_size)
    }
}

pub fn overhead(survey: &Survey<'_>) -> PyResult<Vec<Item>> {
    let storages = Storages::of(survey);
    let (mut workspaces, mut padding) = (Amounts::default(), Amounts::default());
    for segment in segments(survey.heap.py())?.unwrap_or_default() {
        for block in segment.blocks.iter().filter(|block| block.is_allocated()) {
            if storages.is_workspace(block) {
                workspaces.add(Place::Gpu(segment.device), block.size)
            } else {
                padding.add(Place::Gpu(segment.device), block.size - block.requested_size)
            }
        }
    }
    let named = |name, (place, bytes)| Item::new(name, place, bytes);
    let workspaces = workspaces.iter().map(|part| named("cuBLAS workspaces", part));
    Ok(workspaces.chain(padding.iter().map(|it| named("torch's rounding of blocks", it))).collect())
}

pub fn forecast(survey: &Survey<'_>, is_freed: &dyn Fn(Node) -> bool) -> PyResult<Amounts> {
    let segments = segments(survey.heap.py())?;
    let dying = storages(survey)
        .filter(|&(node, buffer)| is_freed(node) && !(buffer.place.is_gpu() && segments.is_some()));
    let mut returned: Amounts = dying.flat_map(|(_, buffer)| buffer.amounts()).collect();

    let (storages, hazards) = (Storages::of(survey), Hazards::of(survey));
    let workspaces_go = hazards.graph.is_none() && !hazards.busy_thread;
    let goes = |block: &Block| {
        !block.is_allocated()
            || storages.at(block).is_some_and(is_freed)
            || workspaces_go && storages.is_workspace(block)
    };
    for segment in segments.unwrap_or_default() {
        let bytes = if segment.blocks.iter().all(goes) {
            segment.total_size
        } else if segment.is_expandable {
            let gaps = segment.blocks.split(|block| !goes(block));
            gaps.map(|gap| whole_pages(segment.address, gap)).sum()
        } else {
            0
        };
        let on_host = host_share(segment.address, bytes);
        returned.extend([(Place::Gpu(segment.device), bytes - on_host), (Place::Host, on_host)]);
    }
    Ok(returned)
}

fn whole_pages(segment_address: usize, gap: &[Block]) -> u64 {
    let start = gap.first().map_or(0, |block| (block.address - segment_address) as u64);
    let end = start + gap.iter().map(|block| block.size).sum::<u64>();
    (end / PAGE_BYTES).saturating_sub(start.div_ceil(PAGE_BYTES)) * PAGE_BYTES
}
