//! The attrs as a Rust program uses them, registered under the real `ir.Attrs` of TVM.

use std::process::Command;
use std::sync::Once;

use tirx_hardware::tcgen05::Selectors;
use tirx_native::attrs::{
    Attrs, BlockScaledObj, InstrFields, InstrObj, TCGen05InstrDescriptorAttrs,
    TensorMapEncodeTiledAttr, TiledObj,
};
use tirx_native::boundary::function;
use tvm_ffi::{Module, ObjectRefCast, ObjectRefCore, RUNTIME_ERROR};

fn load_tvm() {
    static DONE: Once = Once::new();
    DONE.call_once(|| {
        let find =
            "import importlib.util as u; print(u.find_spec('tvm').submodule_search_locations[0])";
        let output = Command::new("python").args(["-c", find]).output().unwrap();
        let package = String::from_utf8(output.stdout).unwrap();
        for library in ["runtime", "compiler"] {
            let path = format!("{}/lib/libtvm_{library}.so", package.trim());
            std::mem::forget(Module::load_from_file(path).unwrap());
        }
        tirx_native::register_compiler().unwrap();
    });
}

fn bf16_fields() -> InstrFields {
    InstrFields {
        d_dtype: "float32".into(),
        a_dtype: "bfloat16".into(),
        b_dtype: "bfloat16".into(),
        M: 128,
        N: 128,
        K: 16,
        trans_a: false,
        trans_b: false,
        n_cta_groups: 1,
        neg_a: false,
        neg_b: false,
        sat_d: false,
        is_sparse: false,
    }
}

#[test]
fn the_objects_have_the_sizes_of_their_cpp_twins() {
    assert_eq!(
        [
            size_of::<InstrObj>(),
            size_of::<BlockScaledObj>(),
            size_of::<TiledObj>()
        ],
        [120, 152, 80]
    );
}

#[test]
fn attrs_made_in_rust_cast_up_and_down() {
    load_tvm();
    let attrs = TCGen05InstrDescriptorAttrs::new(bf16_fields()).unwrap();
    let base = Attrs::from(attrs.clone());
    assert!(base.same_as(&attrs));
    // Unlike `from`, this asks TVM's table of types.
    assert!(attrs.try_cast::<Attrs>().is_ok());
    assert!(base.clone().try_cast::<TensorMapEncodeTiledAttr>().is_err());
    let back = base.try_cast::<TCGen05InstrDescriptorAttrs>().unwrap();
    assert_eq!(
        back.describe().unwrap().encode(Selectors::default()),
        Ok(0x0820_0490)
    );
}

#[test]
fn illegal_fields_make_no_object() {
    load_tvm();
    let refused = TCGen05InstrDescriptorAttrs::new(InstrFields {
        N: 12,
        ..bf16_fields()
    });
    assert_eq!(refused.err().unwrap().seen, "N = 12");
}

#[test]
fn a_panic_becomes_an_error() {
    let panics = function::<()>(|_| panic!("out of cheese"));
    let error = panics.call_packed(&[]).err().unwrap();
    assert_eq!(error.kind(), RUNTIME_ERROR);
    assert!(error.message().contains("out of cheese"));
}
