//! What the native call stack says about a request. Slow, so only for rare decisions.

use vramreclaim_platform::host::backtrace::{calling_library, frames};

/// The operators, without their overloads, that make a tensor to hold data and compute nothing.
const STORING_OPERATORS: [&str; 9] =
    ["to", "_to_copy", "empty", "new_empty", "zeros", "ones", "full", "rand", "randn"];

/// Whether torch called this library itself, and so will catch what it throws.
pub fn torch_is_the_caller() -> bool {
    calling_library().is_some_and(|path| {
        let file = path.rsplit('/').next().unwrap_or_default();
        file.starts_with("libtorch") || file.starts_with("libc10")
    })
}

/// Whether the memory is for data that is being created or moved to the device, such as weights
/// or optimizer state, and not for an operator's result.
///
/// The outermost operator decides, since every operator makes its result with `empty`.
pub fn torch_is_storing() -> bool {
    let verdict = frames().rev().find_map(|frame| operator_name(&frame.symbol).map(stores));
    verdict.unwrap_or(false)
}

/// The name in the mangled form of `at::_ops::NAME::call`.
fn operator_name(symbol: &str) -> Option<&str> {
    let rest = symbol.strip_prefix("_ZN2at4_ops")?;
    let (length, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
    rest.get(..length.parse().ok()?)
}

fn stores(operator: &str) -> bool {
    let mut overloads = STORING_OPERATORS.iter().filter_map(|name| operator.strip_prefix(name));
    overloads.any(|overload| overload.is_empty() || overload.starts_with('_'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_are_told_apart_by_their_symbols() {
        let verdict = |symbol| operator_name(symbol).map(stores);
        assert_eq!(verdict("_ZN2at4_ops15to_dtype_layout4callERKNS_6TensorE"), Some(true));
        assert_eq!(verdict("_ZN2at4_ops10zeros_like4callERKNS_6TensorE"), Some(true));
        assert_eq!(verdict("_ZN2at4_ops4topk4callERKNS_6TensorE"), Some(false));
        assert_eq!(verdict("_ZN2at4_ops6linear4callERKNS_6TensorE"), Some(false));
        assert_eq!(verdict("_PyEval_EvalFrameDefault"), None);
    }
}
