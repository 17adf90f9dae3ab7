//! Stops frameworks from taking a whole GPU: `allow_growth()`, and the part that loading does.

use std::cell::LazyCell;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::base::{Notes, gpu, registry, split_fatal};
use crate::report::GrowthReport;
use crate::traits;
use crate::traits::{Setting, Startup};

/// What loading the extension has put in the environment, for unloading to take out.
static SET_ON_LOAD: Mutex<Vec<Setting>> = Mutex::new(Vec::new());

/// Through Python, whose copy of the environment would otherwise be stale.
fn environment(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    py.import("os")?.getattr("environ")
}

fn has_nvidia_gpu() -> bool {
    gpu::visible_uuids().is_ok_and(|gpus| !gpus.is_empty())
}

/// On an NVIDIA GPU, makes frameworks take memory as they need it. They keep their own allocator,
/// and with it their limits and statistics.
pub fn start_on_demand(py: Python<'_>) -> PyResult<()> {
    if !has_nvidia_gpu() {
        return Ok(());
    }
    for framework in registry::all::<dyn Startup>() {
        if let Ok(Some(settings)) = split_fatal(py, framework.growth(py))?
            && settings.users_choice().is_none()
            && std::env::var_os(settings.on_demand.0).is_none()
        {
            environment(py)?.set_item(settings.on_demand.0, settings.on_demand.1)?;
            SET_ON_LOAD.lock().push(settings.on_demand);
        }
    }
    Ok(())
}

/// Undoes `start_on_demand`, except where the user has changed a setting since.
pub fn stop_on_demand(py: Python<'_>) -> PyResult<()> {
    let settings = std::mem::take(&mut *SET_ON_LOAD.lock());
    for (variable, ours) in settings {
        if std::env::var(variable).is_ok_and(|value| value == ours) {
            environment(py)?.call_method1("pop", (variable, py.None()))?;
        }
    }
    Ok(())
}

pub fn allow_growth(py: Python<'_>) -> PyResult<GrowthReport> {
    let mut notes = Notes::default();
    let too_late = traits::non_returning(py, &mut notes)?;
    let mut growth = GrowthReport { too_late, ..GrowthReport::default() };
    let environment = environment(py)?;
    let lacks_nvidia_gpu = LazyCell::new(|| !has_nvidia_gpu());
    let lacks_pools = LazyCell::new(gpu::lacks_pools);

    for framework in
        registry::all::<dyn Startup>().filter(|it| !growth.too_late.contains(&it.provider.name))
    {
        let name = framework.provider.name;
        let settings = match split_fatal(py, framework.growth(py))? {
            Ok(Some(settings)) => settings,
            Ok(None) => continue,
            Err(error) => {
                notes.add_failure(name, "show its settings", &error);
                continue;
            }
        };
        let wanted = if let Some(choice) = settings.users_choice() {
            notes.add(format!("{name} was left as you set it, with {choice}"));
            vec![]
        } else if *lacks_nvidia_gpu {
            // A build for another maker's GPU refuses CUDA's allocator.
            notes.add("no NVIDIA GPU is visible, so no pool was chosen");
            vec![settings.on_demand]
        } else if *lacks_pools {
            // A framework that is told to use a missing pool may abort the process.
            notes.add(format!("{name} will keep what it takes, as this GPU may have no pool"));
            vec![settings.on_demand]
        } else {
            vec![settings.on_demand, settings.pooled]
        };
        for setting in wanted {
            environment.call_method1("setdefault", setting)?;
            // It has been asked for now, so it outlasts the extension.
            SET_ON_LOAD.lock().retain(|&on_load| on_load != setting);
        }
        let in_force = |(variable, _)| Some((variable, std::env::var(variable).ok()?));
        growth
            .settings
            .extend([settings.on_demand, settings.pooled].into_iter().filter_map(in_force));
    }
    Ok(GrowthReport { notes: notes.into_lines(), ..growth })
}
