//! The counts that are cheap enough to read after every cell. None of them is ever reset.

use itertools::Itertools;
use pyo3::prelude::*;
use vramreclaim_platform::host::process;

use crate::base::{Notes, Place, Registered, ask};
use crate::report::CellMemory;
use crate::traits::{Gauge, Pool, Usage};

/// Each framework's gauge on each GPU, then the process's on the host.
#[derive(Default)]
pub struct Sample(Vec<(&'static str, Gauge)>);

impl Sample {
    pub fn take(py: Python<'_>) -> PyResult<Self> {
        let on_gpus = |framework: &Registered<dyn Pool>| {
            let gauges =
                framework.gauges(py)?.into_iter().filter(|gauge| gauge.usage.place.is_gpu());
            Ok(gauges.map(|gauge| (framework.provider.name, gauge)).collect_vec())
        };
        let mut gauges = ask(py, &mut Notes::default(), "count", on_gpus)?.concat();
        // A framework that holds nothing and keeps no peak would only hide the others' peaks.
        gauges.retain(|(_, gauge)| gauge.usage.live_bytes > 0 || gauge.peak_bytes.is_some());
        gauges.extend(process::Size::now().map(|size| {
            let usage =
                Usage { place: Place::Host, live_bytes: size.resident_bytes, cached_bytes: 0 };
            ("process", Gauge { peak_bytes: size.peak_bytes, ..usage.into() })
        }));
        Ok(Self(gauges))
    }

    pub fn since(&self, before: &Self) -> Vec<CellMemory> {
        let places = self.0.iter().chain(&before.0).map(|(_, gauge)| gauge.usage.place);
        let memory = |device| {
            let peaks = self.at(device).map(|(name, after)| {
                let earlier = before.at(device).find(|(earlier, _)| earlier == name);
                peak(&earlier.map_or_else(|| unused(device), |(_, gauge)| *gauge), after)
            });
            // The peaks of two frameworks need not have come at the same moment.
            let total = peaks.reduce(|a, b| Some((a?.0 + b?.0, false))).flatten();
            let bytes = self.live_bytes(device);
            CellMemory {
                device,
                bytes,
                change_bytes: bytes as i64 - before.live_bytes(device) as i64,
                peak_bytes: total.map(|(bytes, _)| bytes),
                peak_is_exact: total.is_some_and(|(_, is_exact)| is_exact),
            }
        };
        places.sorted().dedup().map(memory).collect()
    }

    fn at(&self, place: Place) -> impl Iterator<Item = &(&'static str, Gauge)> {
        self.0.iter().filter(move |(_, gauge)| gauge.usage.place == place)
    }

    fn live_bytes(&self, place: Place) -> u64 {
        self.at(place).map(|(_, gauge)| gauge.usage.live_bytes).sum()
    }
}

fn unused(place: Place) -> Gauge {
    Gauge {
        usage: Usage { place, live_bytes: 0, cached_bytes: 0 },
        peak_bytes: Some(0),
        ever_allocated_bytes: Some(0),
        ever_reserved_bytes: Some(0),
    }
}

/// The peak between two readings, and whether it is exact. The peak counter gives it only if the
/// counter moved. Otherwise it is no more than the old peak, nor than what was there plus all that
/// was allocated, nor than what was reserved plus all that the driver was asked for.
fn peak(before: &Gauge, after: &Gauge) -> Option<(u64, bool)> {
    let Usage { live_bytes, cached_bytes, .. } = before.usage;
    let (floor, counter) = (live_bytes.max(after.usage.live_bytes), after.peak_bytes?);
    if before.peak_bytes != after.peak_bytes {
        return Some((counter.max(floor), true));
    }
    let rise = |read: fn(&Gauge) -> Option<u64>| read(after)?.checked_sub(read(before)?);
    let bounds = [
        rise(|gauge| gauge.ever_allocated_bytes).map(|rise| live_bytes + rise),
        rise(|gauge| gauge.ever_reserved_bytes).map(|rise| live_bytes + cached_bytes + rise),
    ];
    let ceiling = bounds.into_iter().flatten().fold(counter, u64::min).max(floor);
    Some((ceiling, ceiling == floor))
}
