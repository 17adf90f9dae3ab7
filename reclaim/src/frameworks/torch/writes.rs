//! What torch records of writes to a tensor.

use pyo3::prelude::*;

use super::{Torch, compat};

/// A tensor that takes gradients is a weight, and NumPy's view of one writes without a trace.
/// Lending a storage to NumPy is what stops it from being resizable.
pub fn is_unwritten_tensor(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    let torch = Torch::new(tensor.py())?;
    Ok(torch.get(tensor, compat::VERSION)?.extract::<u64>()? == 0
        && !torch.flag(tensor, "requires_grad")?
        && torch.call("untyped_storage", (tensor,))?.call_method0("resizable")?.is_truthy()?)
}
