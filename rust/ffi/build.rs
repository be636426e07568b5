//! Finds libtvm_ffi for the linker and the tests. The library gets no rpath: the process that
//! loads it already has libtvm_ffi, wherever that is installed.

use std::process::Command;

fn main() {
    let output = Command::new("tvm-ffi-config")
        .arg("--libdir")
        .output()
        .expect("tvm-ffi-config is not on PATH; activate an environment that has apache-tvm-ffi");
    let folder = String::from_utf8_lossy(&output.stdout);
    println!("cargo::rustc-link-arg-tests=-Wl,-rpath,{}", folder.trim());
    // tvm-ffi-sys remembers the folder of its first build, which pip may since have deleted.
    println!("cargo::rustc-link-search=native={}", folder.trim());
    println!("cargo::rerun-if-env-changed=PATH");
}
