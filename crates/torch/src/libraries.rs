//! Loads shared libraries at run time, and finds those that are loaded.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;

use libloading::Library;

/// Loads a library for the rest of the process's life. The error is the loader's own text.
pub(crate) fn load(name: impl AsRef<OsStr>) -> Result<&'static Library, String> {
    // SAFETY: these are libtorch's and NVIDIA's libraries, whose initialisers any thread may run.
    let library = unsafe { Library::new(name.as_ref()) }.map_err(|cause| cause.to_string())?;
    Ok(Box::leak(Box::new(library)))
}

/// Returns the file of a library that is loaded, by the start of its name.
pub fn loaded_library(name: &str) -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mut files = maps.lines().filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..])));
    files.find(|file| file.file_name().is_some_and(|own| own.as_encoded_bytes().starts_with(name.as_bytes())))
}
