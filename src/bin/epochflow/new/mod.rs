//! `epochflow new`: a crate that builds and trains as it is.

mod templates;

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;

use self::templates::Template;
use crate::libtorch;
use crate::source::Source;
use crate::support::{Result, say};

/// Cargo keeps these tested versions, and drops those that the crate does not need.
const LOCK: &str = include_str!("../../../../Cargo.lock");

const BUILD_SCRIPT: &str = r#"//! Records in the program where libtorch is, so that it runs with no variable set.

fn main() {
    let libtorch = std::env::var("DEP_EPOCHFLOW_LIBTORCH_LIB").expect("epochflow names it");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{libtorch}");
}
"#;

const CONFIGURATION: &str = r#"# `.libtorch` is a link to the `torch` directory of PyTorch's wheel. `epochflow doctor` checks it.
[env]
LIBTORCH = { value = ".libtorch", relative = true }
"#;

/// The names of cargo's own directories, and of the crate's dependencies.
const TAKEN: [&str; 6] = ["build", "deps", "examples", "incremental", "clap", "epochflow"];

#[derive(Args)]
pub struct Arguments {
    /// The directory to make, whose last part names the crate
    name: PathBuf,

    /// The program to start from, which comes with generated data
    #[arg(long, value_enum, default_value = "table")]
    template: Template,

    /// Take epochflow from this repository
    #[arg(long, value_name = "URL")]
    git: Option<String>,

    /// Take epochflow from this directory; by default the one that this program was built in
    #[arg(long, value_name = "DIR", conflicts_with = "git")]
    path: Option<PathBuf>,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let directory = &self.name;
        let name = self.crate_name()?;
        let source = self.source()?;
        let manifest = manifest(name, &source.dependency) + &source.patches;
        let given = libtorch::from_variable().unwrap_or_else(|| libtorch::own().to_owned());
        libtorch::check(&given)
            .map_err(|problem| format!("libtorch in {given:?} {problem}; run `epochflow doctor`"))?;
        if fs::symlink_metadata(directory).is_ok() {
            return Err(format!("{directory:?} exists; choose another name"));
        }
        let files = [
            ("Cargo.toml", &manifest[..]),
            ("Cargo.lock", LOCK),
            ("build.rs", BUILD_SCRIPT),
            (".cargo/config.toml", CONFIGURATION),
            (".gitignore", "/target\n/runs\n/model\n/.libtorch\n"),
            ("src/main.rs", self.template.program()),
        ];
        let files =
            files.map(|(name, text)| (name.to_owned(), text.into())).into_iter().chain(self.template.data());
        let write = || {
            for (name, content) in files {
                let file = directory.join(name);
                fs::create_dir_all(file.parent().unwrap_or(directory))?;
                fs::write(file, content)?;
            }
            std::os::unix::fs::symlink(fs::canonicalize(&given)?, directory.join(".libtorch"))
        };
        write()
            .map_err(|cause| format!("cannot write {directory:?}: {cause}; check the path and the disk"))?;
        say(&format!("Made {directory:?}. Its pipeline is in src/main.rs. To train, run this in it:"));
        if self.template == Template::HuggingFace {
            say(
                "    epochflow import sentence-transformers/all-MiniLM-L6-v2 --task text-classification --labels 3 --out model",
            );
        }
        say("    cargo run --release -- -w 2 --out runs/first");
        Ok(())
    }

    fn crate_name(&self) -> Result<&str> {
        let name = self.name.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let is_plain = name.chars().all(|one| one.is_ascii_alphanumeric() || "-_".contains(one));
        if !is_plain || !name.starts_with(|first: char| first.is_ascii_alphabetic()) {
            return Err(format!(
                "{:?} is no name for a crate; start with a letter, and use letters, digits, - and _",
                self.name
            ));
        }
        if TAKEN.contains(&name) {
            return Err(format!("the name {name:?} is taken by cargo or a dependency; choose another"));
        }
        Ok(name)
    }

    fn source(&self) -> Result<Source> {
        match &self.git {
            Some(repository) => Source::git(repository),
            None => Source::directory(self.path.as_deref().unwrap_or(Path::new(env!("CARGO_MANIFEST_DIR")))),
        }
    }
}

fn manifest(name: &str, dependency: &str) -> String {
    format!(
        r#"[package]
name = "{name}"
version = "0.1.0"
edition = "2024"

# So that it builds inside another workspace's directory too.
[workspace]

# Take tch, arrow and timely from epochflow, which re-exports them, so that the versions match.
[dependencies]
clap = {{ version = "4", features = ["derive"] }}
epochflow = {{ {dependency} }}

# These crates do little of the work, and optimising them fully costs minutes.
[profile.release.package]
torch-sys.opt-level = 1
moxcms.opt-level = 0
object_store.opt-level = 0
pxfm.opt-level = 0
reqwest.opt-level = 0
"#
    )
}
