//! A simulated `libcuda.so.1` and `libnvidia-ml.so.1` in one library, so that both see one machine.
//!
//! Device addresses are host addresses, so the bytes are real. `tests/simulated.py` loads it and
//! documents the controls.

/// Exports C functions that run on the locked [`machine::Machine`], unless a test made them fail.
macro_rules! entry_points {
    ($(fn $name:ident($machine:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($argument: $type),*) -> $crate::status::Code {
            $crate::machine::call(stringify!($name), |$machine| {
                $body;
                Ok(())
            })
        }
    )*};
}

mod controls;
mod cuda;
mod machine;
mod memory;
mod nvml;
mod page_table;
mod pointers;
mod runtime;
mod status;
mod streams;
mod torch_lookups;
