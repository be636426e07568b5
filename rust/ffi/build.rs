//! Lets the tests find libtvm_ffi. The library itself gets no such path: it is loaded by a process
//! that already has libtvm_ffi, wherever that is installed.

use std::process::Command;

fn main() {
    let output = Command::new("tvm-ffi-config")
        .arg("--libdir")
        .output()
        .expect("tvm-ffi-config is not on PATH; activate an environment that has apache-tvm-ffi");
    let folder = String::from_utf8_lossy(&output.stdout);
    println!("cargo::rustc-link-arg-tests=-Wl,-rpath,{}", folder.trim());
    println!("cargo::rerun-if-changed=build.rs");
}
