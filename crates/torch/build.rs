//! Compiles the C++ shim against the libtorch that torch-sys has found.

use std::{env, fs};

/// The only version that tch builds with.
const LIBTORCH_VERSION: &str = "2.11.0";
const SOURCES: [&str; 5] =
    ["src/shim.cpp", "src/allocator.cpp", "src/intercept.cpp", "src/operator.cpp", "src/read_hook.cpp"];

fn main() {
    println!("cargo::rustc-env=EPOCHFLOW_LIBTORCH_VERSION={LIBTORCH_VERSION}");
    println!("cargo::metadata=libtorch_version={LIBTORCH_VERSION}");
    if env::var_os("DOCS_RS").is_some() {
        return;
    }
    let given = env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's directory");
    // Resolving links keeps the programs working when the checkout moves.
    let lib = fs::canonicalize(&given).unwrap_or_else(|error| {
        panic!("no libtorch in {given} ({error}); run `make setup`, or `epochflow doctor`")
    });

    for source in SOURCES.into_iter().chain(["src/attempt.h"]) {
        println!("cargo::rerun-if-changed={source}");
    }
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .flag("-isystem")
        .flag(lib.with_file_name("include"))
        // GCC finds these in libtorch's headers after inlining, which `-isystem` does not cover.
        .flag_if_supported("-Wno-maybe-uninitialized")
        .files(SOURCES)
        .compile("epochflow_shim");

    // This reaches only this crate's tests, since cargo passes no linker arguments on to dependents.
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", lib.display());
    println!("cargo::metadata=libtorch_lib={}", lib.display());
}
