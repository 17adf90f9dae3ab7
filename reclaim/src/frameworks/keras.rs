//! Keras. Its memory is its backend's; this only keeps a model's internals out of paths.

use pyo3::prelude::*;

use crate::base::{Provider, loaded};
use crate::heap::{Kind, Marker};
use crate::survey::{BoxedInspector, HeapHooks};

const MODULE: &str = "keras.src.layers.layer";
const LAYER: Kind = Kind { module: "keras", name: "layer" };

struct Keras;
register!(Keras as Provider::framework("Keras", MODULE) => HeapHooks);

impl HeapHooks for Keras {
    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<BoxedInspector<'py>> {
        let layer = loaded(py, MODULE)?.getattr("Layer")?.cast_into()?;
        Ok(Box::new(Marker(vec![(layer, LAYER)])))
    }

    fn opaque_kinds(&self) -> &'static [Kind] {
        &[LAYER]
    }
}
