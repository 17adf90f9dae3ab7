//! NumPy arrays, which the collector does not look into.

mod handler;
mod mover;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};

use super::{BoxedInspector, Framework, Registration};
use crate::base::place::{Offload, Place};
use crate::heap::reflect::Getter;
use crate::heap::{Buffer, Findings, Inspector, Kind, Link, Pattern, raw};
use crate::offload::overlay;
use crate::traits::Mover;

const ARRAY: Kind = "numpy array";
static BASE: Link = Link { label: "", native: false };
static ELEMENT: Link = Link { label: "[…]", native: false };
/// Asking for an address costs a microsecond, and counting a small array twice does no harm.
const LOCATED_FROM_BYTES: u64 = 4096;

struct NumPy;
inventory::submit!(Registration(&NumPy));

impl Framework for NumPy {
    fn module(&self) -> &'static str {
        "numpy"
    }

    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<Option<BoxedInspector<'py>>> {
        let array = py.import("numpy")?.getattr("ndarray")?;
        Ok(Some(Box::new(Arrays {
            base: Getter::new(&array, "base")?,
            nbytes: Getter::new(&array, "nbytes")?,
            dtype: Getter::new(&array, "dtype")?,
            flat: Getter::new(&array, "flat")?,
            interface: Getter::new(&array, "__array_interface__")?,
            array: array.cast_into()?,
        })))
    }

    fn mover(&self) -> Option<&'static dyn Mover> {
        Some(&mover::ArrayMover)
    }
}

struct Arrays<'py> {
    array: Bound<'py, PyType>,
    base: Getter<'py>,
    nbytes: Getter<'py>,
    dtype: Getter<'py>,
    flat: Getter<'py>,
    interface: Getter<'py>,
}

impl<'py> Inspector<'py> for Arrays<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        vec![(Pattern::Subclass(self.array.clone()), ARRAY)]
    }

    fn inspect(
        &self,
        _kind: Kind,
        array: &Bound<'py, PyAny>,
        found: &mut Findings<'py>,
    ) -> PyResult<()> {
        let base = self.base.get(array)?;
        found.link(base.clone(), &BASE);
        if raw::is_a(&base, &self.array) {
            return Ok(());
        }
        let (bytes, borrowed) = (self.nbytes.get(array)?.extract()?, !base.is_none());
        let (address, bytes) = if borrowed || bytes >= LOCATED_FROM_BYTES {
            self.extent(array, bytes)?
        } else {
            (0, bytes)
        };
        let offload = (!borrowed && overlay::is_parked(address)).then_some(Offload::Parked);
        found.buffer(Buffer { borrowed, offload, ..Buffer::new(Place::Host, address, bytes) });

        let dtype = self.dtype.get(array)?;
        if !borrowed && dtype.getattr(intern!(array.py(), "hasobject"))?.is_truthy()? {
            match dtype.getattr("kind")?.extract()? {
                'O' => {
                    self.flat.get(array)?.try_iter()?.try_for_each(|element| {
                        element.map(|element| found.link(element, &ELEMENT))
                    })?
                }
                'V' => found.link(self.array.call_method1("tolist", (array,))?, &BASE),
                _ => {}
            }
        }
        Ok(())
    }
}

impl<'py> Arrays<'py> {
    fn extent(&self, array: &Bound<'py, PyAny>, bytes: u64) -> PyResult<(usize, u64)> {
        let interface = self.interface.get(array)?.cast_into::<PyDict>()?.into_any();
        let first: usize = interface.get_item("data")?.get_item(0)?.extract()?;
        let shape: Vec<isize> = interface.get_item("shape")?.extract()?;
        let Some(strides) =
            interface.get_item("strides")?.extract::<Option<Vec<isize>>>()?.filter(|_| bytes > 0)
        else {
            return Ok((first, bytes));
        };
        let item_bytes = bytes / shape.iter().product::<isize>() as u64;
        Ok(Buffer::extent(first, &shape, &strides, item_bytes))
    }
}
