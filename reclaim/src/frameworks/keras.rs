//! Keras. Its memory is its backend's; this only keeps a model's internals out of paths.

use pyo3::prelude::*;

use super::{BoxedInspector, Framework, Registration, loaded};
use crate::heap::{Kind, Marker};

const LAYER: Kind = "keras layer";

struct Keras;
inventory::submit!(Registration(&Keras));

impl Framework for Keras {
    fn module(&self) -> &'static str {
        "keras.src.layers.layer"
    }

    fn name(&self) -> &'static str {
        "Keras"
    }

    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<Option<BoxedInspector<'py>>> {
        let layer = loaded(py, self.module())?.getattr("Layer")?.cast_into()?;
        Ok(Some(Box::new(Marker(vec![(layer, LAYER)]))))
    }

    fn opaque_kinds(&self) -> &'static [Kind] {
        &[LAYER]
    }
}
