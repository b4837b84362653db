//! Where libtorch is, and what its files say.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;

pub const VERSION: &str = env!("EPOCHFLOW_LIBTORCH_VERSION");

/// The one that this program was built with.
pub fn own() -> &'static Path {
    Path::new(env!("EPOCHFLOW_LIBTORCH"))
}

/// The variable comes before any crate's configuration.
pub fn from_variable() -> Option<PathBuf> {
    std::env::var_os("LIBTORCH").map(PathBuf::from)
}

/// What a crate around the current directory gives cargo, and the file that says so.
pub fn from_configuration() -> Option<(PathBuf, PathBuf)> {
    std::env::current_dir().ok()?.ancestors().find_map(|directory| {
        let file = directory.join(".cargo/config.toml");
        let configuration: toml::Table = fs::read_to_string(&file).ok()?.parse().ok()?;
        let entry = configuration.get("env")?.get("LIBTORCH")?;
        Some((directory.join(entry.get("value").unwrap_or(entry).as_str()?), file))
    })
}

/// Whether a crate can be built with it. The error goes after the directory's name.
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

/// Its version, if that is known and wrong.
pub fn other_version(directory: &Path) -> Option<String> {
    let archive = || Some(fs::read_to_string(directory.join("build-version")).ok()?.trim().to_owned());
    fact(directory, "__version__").or_else(archive).filter(|found| found.split('+').next() != Some(VERSION))
}

/// The major version of CUDA that a wheel was built for.
pub fn cuda(directory: &Path) -> Option<u32> {
    fact(directory, "cuda")?.split('.').next()?.parse().ok()
}

/// From a line such as `cuda: Optional[str] = '13.0'` in a wheel's `version.py`.
fn fact(directory: &Path, name: &str) -> Option<String> {
    let text = fs::read_to_string(directory.join("version.py")).ok()?;
    let line = text.lines().find(|line| line.split([' ', ':']).next() == Some(name))?;
    line.split(['\'', '"']).nth(1).map(str::to_owned)
}
