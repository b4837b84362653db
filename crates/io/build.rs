//! Lets this crate's tests start when they are built with the whole workspace.
//!
//! They call nothing of libtorch. But cargo then gives `epochflow-core` its feature `tch`, and the linker may keep
//! tch's initialisers. Linker arguments do not reach dependents, so nothing else is affected.

fn main() {
    println!("cargo::rerun-if-env-changed=LIBTORCH");
    if let Ok(libtorch) = std::env::var("LIBTORCH") {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{libtorch}/lib");
    }
}
