//! Where libtorch is, and what its files say.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{Result, read_toml};

pub const VERSION: &str = env!("EPOCHFLOW_LIBTORCH_VERSION");

/// Returns the libtorch that this program was built with.
pub fn own() -> &'static Path {
    Path::new(env!("EPOCHFLOW_LIBTORCH"))
}

/// Returns the variable `LIBTORCH`, which comes before any crate's configuration.
pub fn from_variable() -> Option<PathBuf> {
    std::env::var_os("LIBTORCH").map(PathBuf::from)
}

/// Returns the libtorch that a crate around the current directory gives cargo, and the file that says so.
pub fn from_configuration() -> Option<(PathBuf, PathBuf)> {
    std::env::current_dir().ok()?.ancestors().find_map(|directory| {
        let file = directory.join(".cargo/config.toml");
        let configuration = read_toml(&file)?;
        let entry = configuration.get("env")?.get("LIBTORCH")?;
        Some((directory.join(entry.get("value").unwrap_or(entry).as_str()?), file))
    })
}

/// Checks that a crate can be built with this libtorch. The error goes after the directory's name.
pub fn check(directory: &Path) -> Result<()> {
    if !directory.is_dir() {
        return Err("does not exist".to_owned());
    }
    let needed = ["lib/libtorch_cpu.so", "lib/libc10.so", "include/ATen/ATen.h"];
    if let Some(missing) = needed.iter().find(|name| !directory.join(name).is_file()) {
        return Err(format!("has no {missing}, so it is not a whole `torch` package"));
    }
    other_version(directory).map_or(Ok(()), |found| Err(format!("has version {found:?}, not {VERSION}")))
}

/// Returns this libtorch's version, if that is known and wrong.
pub fn other_version(directory: &Path) -> Option<String> {
    let archive = || Some(fs::read_to_string(directory.join("build-version")).ok()?.trim().to_owned());
    version_field(directory, "__version__")
        .or_else(archive)
        .filter(|found| found.split('+').next() != Some(VERSION))
}

/// Returns the major version of CUDA that a wheel was built for.
pub fn cuda(directory: &Path) -> Option<u32> {
    version_field(directory, "cuda")?.split('.').next()?.parse().ok()
}

/// Reads a value from a line such as `cuda: Optional[str] = '13.0'` in a wheel's `version.py`.
fn version_field(directory: &Path, name: &str) -> Option<String> {
    let text = fs::read_to_string(directory.join("version.py")).ok()?;
    let line = text.lines().find(|line| line.split([' ', ':']).next() == Some(name))?;
    line.split(['\'', '"']).nth(1).map(str::to_owned)
}
