//! Tells the tests where libtorch, the checkout and the root package's programs are.

use std::env;
use std::path::PathBuf;

fn main() {
    let folder = |variable: &str, levels_up: usize| {
        let path = PathBuf::from(env::var_os(variable).expect("cargo sets it"));
        path.ancestors().nth(levels_up).expect("it is deep enough").display().to_string()
    };
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", folder("DEP_EPOCHFLOW_LIBTORCH_LIB", 0));
    println!("cargo::rustc-env=CHECKOUT={}", folder("CARGO_MANIFEST_DIR", 2));
    println!("cargo::rustc-env=PROGRAMS={}", folder("OUT_DIR", 3));
}
