//! Where a new crate takes epochflow from: a repository, a checkout, or unpacked packages.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use crate::support::{Result, read_toml};

const ESCAPED_IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// The parts of the new crate's manifest that name the source.
pub struct Source {
    /// The key and the value in epochflow's entry.
    pub dependency: String,
    /// A `[patch.crates-io]` section, or nothing if none is needed.
    pub patches: String,
}

impl Source {
    /// Takes a URL, or the path of a local repository.
    pub fn git(given: &str) -> Result<Self> {
        let url = if given.contains("://") { given.to_owned() } else { file_url(given)? };
        Ok(Self { dependency: entry("git", &url), patches: String::new() })
    }

    /// Takes a checkout, or the unpacked package of epochflow with its other packages beside it.
    pub fn directory(given: &Path) -> Result<Self> {
        let found = fs::canonicalize(given).ok().filter(|directory| holds_package(directory, "epochflow"));
        let Some(directory) = found.as_deref().and_then(Path::to_str) else {
            return Err(format!("epochflow's source is not in {given:?}; give --path DIR or --git URL"));
        };
        let mut siblings = BTreeMap::new();
        find_siblings(Path::new(directory), &mut siblings)?;
        let mut patches = String::new();
        if !siblings.is_empty() {
            patches += "\n# These parts of epochflow are in no registry.\n[patch.crates-io]\n";
        }
        for (name, sibling) in siblings {
            patches += &format!("{name} = {{ {} }}\n", entry("path", &sibling.to_string_lossy()));
        }
        Ok(Self { dependency: entry("path", directory), patches })
    }
}

/// Formats a key and a value as TOML, in which a JSON string is valid.
fn entry(key: &str, value: &str) -> String {
    format!("{key} = {}", serde_json::Value::from(value))
}

fn file_url(given: &str) -> Result<String> {
    let is_repository = |path: &PathBuf| [".git", "HEAD"].iter().any(|name| path.join(name).exists());
    let directory = fs::canonicalize(given).ok().filter(is_repository).ok_or_else(|| {
        format!("--git {given:?} is no URL and no repository; write it as https://host/path or ssh://user@host/path")
    })?;
    Ok(format!("file://{}", percent_encode(directory.as_os_str().as_encoded_bytes(), ESCAPED_IN_URL)))
}

fn holds_package(directory: &Path, name: &str) -> bool {
    let manifest = read_toml(directory.join("Cargo.toml"));
    manifest.as_ref().and_then(|manifest| manifest.get("package")?.get("name")?.as_str()) == Some(name)
}

/// Adds the directories of the `epochflow-*` packages that `package` needs, directly or through one another.
///
/// `cargo package` replaces the path of each by its version, so that cargo would look for it on crates.io.
fn find_siblings(package: &Path, found: &mut BTreeMap<String, PathBuf>) -> Result<()> {
    let manifest = read_toml(package.join("Cargo.toml")).unwrap_or_default();
    let tables = ["dependencies", "build-dependencies"].map(|kind| manifest.get(kind)?.as_table());
    for (name, dependency) in tables.into_iter().flatten().flatten() {
        let Some(version) = dependency.get("version").and_then(toml::Value::as_str) else { continue };
        if !name.starts_with("epochflow-") || dependency.get("path").is_some() || found.contains_key(name) {
            continue;
        }
        let sibling = package.with_file_name(format!("{name}-{}", version.trim_start_matches('=')));
        if !holds_package(&sibling, name) {
            return Err(format!(
                "{package:?} needs {name}, which is not in {sibling:?}; unpack all of `cargo package --workspace` side by side"
            ));
        }
        found.insert(name.clone(), sibling.clone());
        find_siblings(&sibling, found)?;
    }
    Ok(())
}
