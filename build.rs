//! Compiles the C++ shim and lets our programs find libtorch with no variable set.

use std::{env, fs};

/// The only one that tch builds with.
const LIBTORCH_VERSION: &str = "2.11.0";

fn main() {
    println!("cargo::rustc-env=EPOCHFLOW_LIBTORCH_VERSION={LIBTORCH_VERSION}");
    if env::var_os("DOCS_RS").is_some() {
        return println!("cargo::rustc-env=EPOCHFLOW_LIBTORCH=");
    }
    let given = env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's directory");
    // Resolving links keeps the programs working when the checkout moves.
    let lib = fs::canonicalize(&given).unwrap_or_else(|error| {
        panic!("no libtorch in {given} ({error}); run `make setup`, or `epochflow doctor`")
    });
    let include = lib.with_file_name("include");

    let sources = ["src/device/shim.cpp", "src/device/allocator.cpp"];
    sources.iter().for_each(|source| println!("cargo::rerun-if-changed={source}"));
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .flag("-isystem")
        .flag(&include)
        // GCC finds these in libtorch's headers after inlining, which `-isystem` does not cover.
        .flag_if_supported("-Wno-maybe-uninitialized")
        .files(sources)
        .compile("epochflow_shim");

    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", lib.display());
    println!("cargo::rustc-env=EPOCHFLOW_LIBTORCH={}", lib.parent().unwrap_or(&lib).display());
    println!("cargo::metadata=libtorch_lib={}", lib.display());
}
