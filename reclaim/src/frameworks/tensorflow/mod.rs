//! TensorFlow. A variable's memory lives as long as its handle, which is itself an eager tensor.

mod gradients;

use std::iter::repeat_n;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use crate::base::gpu::reset;
use crate::base::{Place, Provider, imported, loaded};
use crate::heap::{Buffer, Findings, Getter, Inspector, Kind, Pattern};
use crate::survey::{BoxedInspector, HeapHooks};
use crate::traits::{GrowthSettings, Pool, Startup, Usage};

const OPS: &str = "tensorflow.python.framework.ops";
const CONTEXT: &str = "tensorflow.python.eager.context";
const TENSOR: Kind = Kind { module: "tensorflow", name: "tensor" };
const DT_RESOURCE: u32 = 20;
const POOLED: crate::traits::Setting = ("TF_GPU_ALLOCATOR", "cuda_malloc_async");
/// Asking for an address waits for the device, and counting a small tensor twice does no harm.
const LOCATED_FROM_BYTES: u64 = 1 << 16;

struct TensorFlow;
register!(TensorFlow as Provider::framework("TensorFlow", "tensorflow") => HeapHooks, Pool, Startup);

impl HeapHooks for TensorFlow {
    fn inspector<'py>(&self, py: Python<'py>) -> PyResult<BoxedInspector<'py>> {
        let class = loaded(py, OPS)?.getattr("EagerTensor")?;
        Ok(Box::new(Tensors {
            device: Getter::new(&class, "device")?,
            backing_device: Getter::new(&class, "backing_device")?,
            handle_data: Getter::new(&class, "_handle_data")?,
            as_dtype: loaded(py, "tensorflow.python.framework.dtypes")?.getattr("as_dtype")?,
            to_dlpack: loaded(py, "tensorflow.python.pywrap_tfe")?
                .getattr("TFE_ToDlpackCapsule")?,
            gpus: gpus(py)?,
            class: class.cast_into()?,
        }))
    }

    fn is_constant(&self, _: &Bound<'_, PyAny>, class: (&str, &str)) -> PyResult<bool> {
        Ok(class == (OPS, "EagerTensor"))
    }
}

impl Pool for TensorFlow {
    fn usage(&self, py: Python<'_>) -> PyResult<Vec<Usage>> {
        let mut usages = Vec::new();
        for (logical, gpu) in gpus(py)?.into_iter().enumerate() {
            let Some((gpu, context)) = gpu.zip(context(py)?) else { continue };
            let info = context.call_method1("get_memory_info", (format!("GPU:{logical}"),))?;
            let live_bytes = info.get_item("current")?.extract()?;
            usages.push(Usage { place: Place::Gpu(gpu), live_bytes, cached_bytes: 0 });
        }
        Ok(usages)
    }
}

impl Startup for TensorFlow {
    fn has_started_on(&self, py: Python<'_>, gpu: u32) -> PyResult<bool> {
        Ok(gpus(py)?.contains(&Some(gpu)))
    }

    fn never_returns_memory(&self, py: Python<'_>) -> PyResult<bool> {
        let gives_back = std::env::var(POOLED.0).is_ok_and(|name| name.starts_with("cuda_malloc"));
        Ok(!gives_back && gpus(py)?.iter().any(Option::is_some))
    }

    fn may_lose_context(&self) -> bool {
        true
    }

    fn growth(&self, py: Python<'_>) -> PyResult<Option<GrowthSettings>> {
        let mut limit = None;
        if let Some(context) = imported(py, CONTEXT).map(|_| context(py)).transpose()?.flatten() {
            let is_split = context.getattr("_virtual_device_map")?.is_truthy()?;
            limit = is_split.then_some("set_logical_device_configuration()");
        }
        Ok(Some(GrowthSettings {
            on_demand: ("TF_FORCE_GPU_ALLOW_GROWTH", "true"),
            pooled: POOLED,
            limit,
        }))
    }
}

/// The eager context, if there is one. It need not have started its devices.
fn context(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    loaded(py, CONTEXT)?.call_method0("context_safe")?.extract().map_err(Into::into)
}

/// CUDA's number for each of `GPU:0`, `GPU:1` and so on, once TensorFlow has started them. A GPU
/// may be hidden from it or split into several. `None` is one whose context has been closed.
fn gpus(py: Python<'_>) -> PyResult<Vec<Option<u32>>> {
    let Some(context) = context(py)? else { return Ok(Vec::new()) };
    if !context.getattr("_initialized")?.is_truthy()? {
        return Ok(Vec::new());
    }
    let mut gpus = Vec::new();
    for device in context.getattr("_visible_device_list")?.try_iter()? {
        let device = device?;
        if let Some(("GPU", index)) = parse_device(device.getattr("name")?.extract()?) {
            let parts = context.getattr("_virtual_device_map")?.call_method1("get", (&device,))?;
            let count = if parts.is_truthy()? { parts.len()? } else { 1 };
            gpus.extend(repeat_n((!reset::was_destroyed(index)).then_some(index), count));
        }
    }
    Ok(gpus)
}

/// The type and number that end a name such as `/job:localhost/replica:0/task:0/device:GPU:1`.
fn parse_device(name: &str) -> Option<(&str, u32)> {
    let (kind, index) = name.rsplit_once("device:")?.1.split_once(':')?;
    Some((kind, index.parse().ok()?))
}

struct Tensors<'py> {
    class: Bound<'py, PyType>,
    device: Getter<'py>,
    backing_device: Getter<'py>,
    handle_data: Getter<'py>,
    as_dtype: Bound<'py, PyAny>,
    to_dlpack: Bound<'py, PyAny>,
    gpus: Vec<Option<u32>>,
}

impl<'py> Inspector<'py> for Tensors<'py> {
    fn patterns(&self) -> Vec<(Pattern<'py>, Kind)> {
        vec![(Pattern::Subclass(self.class.clone()), TENSOR)]
    }

    fn inspect(&self, tensor: &Bound<'py, PyAny>, found: &mut Findings<'py>) -> PyResult<()> {
        let call = |name| self.class.call_method1(name, (tensor,));
        let dtype: u32 = call(intern!(tensor.py(), "_datatype_enum"))?.extract()?;
        if dtype == DT_RESOURCE {
            return self.variable(tensor, found);
        }
        let Some(place) = self.place(&self.backing_device.get(tensor)?)? else { return Ok(()) };
        let elements: u64 = call(intern!(tensor.py(), "_num_elements"))?.extract()?;
        let bytes = elements * self.item_bytes(dtype)?;
        // DLPack has no code for some types, the quantized among them.
        let address = (bytes >= LOCATED_FROM_BYTES).then(|| self.address(tensor).ok()).flatten();
        found.buffer(Buffer::new(place, address.unwrap_or(0), bytes));
        Ok(())
    }
}

impl<'py> Tensors<'py> {
    /// It gets no address: reading a variable can copy it.
    fn variable(&self, handle: &Bound<'py, PyAny>, found: &mut Findings<'py>) -> PyResult<()> {
        let data = self.handle_data.get(handle)?;
        let Some(place) = self.place(&self.device.get(handle)?)?.filter(|_| !data.is_none()) else {
            return Ok(());
        };
        let value = data.getattr("shape_and_type")?.get_item(0)?;
        let mut bytes = self.item_bytes(value.getattr("dtype")?.extract()?)?;
        for dimension in value.getattr("shape")?.getattr("dim")?.try_iter()? {
            bytes *= dimension?.getattr("size")?.extract::<u64>()?;
        }
        found.buffer(Buffer::new(place, 0, bytes));
        Ok(())
    }

    fn place(&self, device: &Bound<'py, PyAny>) -> PyResult<Option<Place>> {
        Ok(match parse_device(device.extract()?) {
            Some(("CPU", _)) => Some(Place::Host),
            Some(("GPU", logical)) => {
                self.gpus.get(logical as usize).and_then(|gpu| gpu.map(Place::Gpu))
            }
            _ => None,
        })
    }

    /// Zero for strings and variants, whose size is not fixed.
    fn item_bytes(&self, dtype: u32) -> PyResult<u64> {
        self.as_dtype.call1((dtype,))?.getattr(intern!(self.class.py(), "size"))?.extract()
    }

    /// `reshape` and `identity` share memory, and only a DLPack export shows where it is.
    #[allow(unsafe_code)]
    fn address(&self, tensor: &Bound<'py, PyAny>) -> PyResult<usize> {
        let capsule = self.to_dlpack.call1((tensor,))?.cast_into::<PyCapsule>()?;
        let exported = capsule.pointer_checked(Some(c"dltensor"))?;
        // SAFETY: a capsule of that name holds a `DLManagedTensor`, which begins with the address.
        Ok(unsafe { exported.cast::<usize>().read() })
    }
}
