//! Arrow, which also holds the strings of pandas and the rows of Hugging Face datasets.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::base::{Notes, Place, Provider, loaded};
use crate::heap::{Buffer, Findings, Getter, Inspector, Kind, Link, Pattern, cpython};
use crate::survey::{BoxedInspector, Hazards, HeapHooks};
use crate::traits::{Pool, Usage};

const BUFFER: Kind = Kind { module: "pyarrow", name: "buffer" };
const ARRAY: Kind = Kind { module: "pyarrow", name: "array" };
const COLUMN: Kind = Kind { module: "pyarrow", name: "chunked array" };
const TABLE: Kind = Kind { module: "pyarrow", name: "table" };
/// Each part is shown to Python as a new object, which lives only as long as the walk.
static PART: Link = Link::native("");

struct Arrow;
register!(Arrow as Provider::framework("Arrow", "pyarrow") => HeapHooks, Pool);

impl HeapHooks for Arrow {
    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<BoxedInspector<'py>> {
        let library = loaded(py, "pyarrow.lib")?;
        let class = |name| Ok::<_, PyErr>(library.getattr(name)?.cast_into::<PyType>()?);
        Ok(Box::new(Parts {
            buffer: class("Buffer")?,
            array: class("Array")?,
            dictionary: class("DictionaryArray")?,
            column: class("ChunkedArray")?,
            table: class("_Tabular")?,
            python_type: class("ExtensionType")?,
        }))
    }

    fn opaque_kinds(&self) -> &'static [Kind] {
        &[ARRAY, COLUMN, TABLE]
    }
}

impl Pool for Arrow {
    fn usage(&self, py: Python<'_>) -> PyResult<Vec<Usage>> {
        let live_bytes = pool(py)?.call_method0("bytes_allocated")?.extract()?;
        Ok(vec![Usage { place: Place::Host, live_bytes, cached_bytes: 0 }])
    }

    /// Arrow has an allocator of its own, which `malloc_trim` does not reach.
    fn trim(&self, py: Python<'_>, _: &Hazards, _: &mut Notes) -> PyResult<()> {
        pool(py)?.call_method0("release_unused").map(drop)
    }
}

fn pool(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    loaded(py, "pyarrow.lib")?.call_method0("default_memory_pool")
}

struct Parts<'py> {
    buffer: Bound<'py, PyType>,
    array: Bound<'py, PyType>,
    dictionary: Bound<'py, PyType>,
    column: Bound<'py, PyType>,
    table: Bound<'py, PyType>,
    python_type: Bound<'py, PyType>,
}

impl<'py> Inspector<'py> for Parts<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        [(&self.buffer, BUFFER), (&self.array, ARRAY), (&self.column, COLUMN), (&self.table, TABLE)]
            .map(|(class, kind)| (Pattern::Subclass(class.clone()), kind))
            .into()
    }

    fn inspect(&self, object: &Bound<'py, PyAny>, found: &mut Findings<'py>) -> PyResult<()> {
        let py = object.py();
        let parts = match found.kind {
            BUFFER => return self.buffer(object, found),
            ARRAY => {
                if cpython::is_a(object, &self.dictionary) {
                    found.link(Getter::new(&self.dictionary, "dictionary")?.get(object)?, &PART);
                }
                self.array.call_method1(intern!(py, "buffers"), (object,))?
            }
            // Wrapping the chunks of a type that was defined in Python would run its code.
            COLUMN
                if cpython::is_a(
                    &Getter::new(&self.column, "type")?.get(object)?,
                    &self.python_type,
                ) =>
            {
                let bytes = self.column.call_method1("get_total_buffer_size", (object,))?;
                found.buffer(Buffer::new(Place::Host, 0, bytes.extract()?));
                return Ok(());
            }
            COLUMN => Getter::new(&self.column, "chunks")?.get(object)?,
            _ => Getter::new(&self.table, "columns")?.get(object)?,
        };
        parts.try_iter()?.try_for_each(|part| part.map(|part| found.link(part, &PART)))
    }
}

impl<'py> Parts<'py> {
    fn buffer(&self, buffer: &Bound<'py, PyAny>, found: &mut Findings<'py>) -> PyResult<()> {
        let py = buffer.py();
        if !buffer.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            return Ok(());
        }
        let address: usize = buffer.getattr(intern!(py, "address"))?.extract()?;
        let bytes = buffer.getattr(intern!(py, "size"))?.extract()?;
        // It may wrap a NumPy array, and does not say.
        found.buffer(Buffer { borrowed: true, ..Buffer::new(Place::Host, address, bytes) });
        Ok(())
    }
}
