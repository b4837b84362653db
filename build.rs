//! Records where libtorch is, so that our programs and those of dependent crates run with no variable set.

use std::env;
use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The `epochflow` program links no libtorch, so it cannot ask the library for these two.
    let version = env::var("DEP_EPOCHFLOW_TORCH_LIBTORCH_VERSION").expect("epochflow-torch names it");
    println!("cargo::rustc-env=EPOCHFLOW_LIBTORCH_VERSION={version}");
    if env::var_os("DOCS_RS").is_some() {
        return println!("cargo::rustc-env=EPOCHFLOW_LIBTORCH=");
    }
    let lib = env::var("DEP_EPOCHFLOW_TORCH_LIBTORCH_LIB").expect("epochflow-torch names it");
    let lib = Path::new(&lib);
    println!("cargo::rustc-env=EPOCHFLOW_LIBTORCH={}", lib.parent().unwrap_or(lib).display());

    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", lib.display());
    println!("cargo::metadata=libtorch_lib={}", lib.display());
}
