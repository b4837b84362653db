//! Compiles the C++ shim and lets our programs find libtorch with no variable set.

use std::{env, fs};

fn main() {
    let given = env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's directory");
    // Resolving links keeps the programs working when the checkout moves.
    let lib = fs::canonicalize(&given)
        .unwrap_or_else(|error| panic!("no libtorch in {given} ({error}); run `make setup`"));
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
    println!("cargo::metadata=libtorch_lib={}", lib.display());
}
