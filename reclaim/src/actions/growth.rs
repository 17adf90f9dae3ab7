//! `allow_growth()`: stops frameworks from taking a whole GPU for good.

use std::cell::LazyCell;

use pyo3::prelude::*;

use crate::error::{guarded, survivable};
use crate::frameworks::{self, Notes};
use crate::gpu;
use crate::report::GrowthReport;

/// Makes TensorFlow and JAX take GPU memory as they need it, and give it back.
#[pyfunction]
pub fn allow_growth(py: Python<'_>) -> PyResult<GrowthReport> {
    guarded(|| {
        let mut notes = Notes::default();
        let too_late = frameworks::hoarders(py, &mut notes)?;
        let mut growth = GrowthReport { too_late, ..GrowthReport::default() };
        // Through Python, whose copy of the environment would otherwise be stale.
        let environment = py.import("os")?.getattr("environ")?;
        let lacks_pools = LazyCell::new(gpu::lacks_pools);

        for framework in frameworks::all().filter(|it| !growth.too_late.contains(&it.name())) {
            let name = framework.name();
            let settings = match survivable(py, framework.growth(py))? {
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
            } else if *lacks_pools {
                // TensorFlow would abort the process.
                notes.add(format!("{name} will keep what it takes, as this GPU may have no pool"));
                vec![settings.on_demand]
            } else {
                vec![settings.on_demand, settings.pooled]
            };
            for setting in wanted {
                environment.call_method1("setdefault", setting)?;
            }
            let in_force = |(variable, _)| Some((variable, std::env::var(variable).ok()?));
            growth
                .settings
                .extend([settings.on_demand, settings.pooled].into_iter().filter_map(in_force));
        }
        Ok(GrowthReport { notes: notes.into_lines(), ..growth })
    })
}
