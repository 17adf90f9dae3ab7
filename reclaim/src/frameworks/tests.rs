//! Runs the example from the docs.

#[path = "../../../examples/acme.rs"]
mod acme;

use pyo3::prelude::*;

use crate::actions::free::free_all;
use crate::actions::holders::holders;
use crate::base::Place;

#[test]
fn a_framework_takes_part_by_registering() -> PyResult<()> {
    let setup = c"
import sys, types
acme = sys.modules['acme'] = types.ModuleType('acme')
acme.Array = type('Array', (), {'__slots__': ('gpu', 'address', 'nbytes')})
acme.empty_cache = lambda: setattr(acme, 'was_trimmed', True)
array = acme.Array()
array.gpu, array.address, array.nbytes = 1, 4096, 1 << 30
";
    Python::initialize();
    Python::attach(|py| {
        py.run(setup, None, None)?;
        let top = holders(py, None)?.holders.remove(0);
        assert_eq!((top.name.as_str(), top.device, top.bytes), ("array", Place::Gpu(1), 1 << 30));
        free_all(py, false, false)?;
        py.run(c"assert acme.was_trimmed", None, None)
    })
}
