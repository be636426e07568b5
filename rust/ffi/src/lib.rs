//! The native library of `tvm_tirx`.
//!
//! It exports two functions, each of which registers tvm-ffi globals named `tvm_tirx.*`:
//! `register_runtime` needs only tvm-ffi, and `register_compiler` needs TVM's compiler as well.

mod aligned_copies;
pub mod attrs;
pub mod boundary;
mod driver;
mod held;
mod queries;
mod recent;
mod reflection;
mod runtime;
mod scratch;
mod stream_k;
mod tensors;

use std::sync::Once;

use tvm_ffi::Result;

/// Registers what compiled kernels call. Later calls do nothing.
pub fn register_runtime() -> Result<()> {
    static DONE: Once = Once::new();
    once(&DONE, || {
        runtime::register()?;
        scratch::register()?;
        held::register()?;
        stream_k::register()?;
        tensors::register()?;
        aligned_copies::register()
    })
}

/// Registers the attrs and the queries that the compiler makes. Later calls do nothing.
pub fn register_compiler() -> Result<()> {
    static DONE: Once = Once::new();
    // Outside `once`, so that a call that comes before TVM is loaded can be made again.
    reflection::type_index("ir.Attrs")?;
    once(&DONE, || {
        attrs::register().and_then(|()| queries::register())
    })
}

fn once(done: &Once, register: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut result = Ok(());
    done.call_once(|| result = register());
    result
}

mod exports {
    use tvm_ffi::tvm_ffi_dll_export_typed_func as export;

    use crate::boundary::catch_panic;

    export!(register_runtime, || catch_panic(crate::register_runtime));
    export!(register_compiler, || catch_panic(crate::register_compiler));
}
