//! `epochflow doctor`: a line for each thing that a build or a run needs.
//!
//! libtorch and CUDA are tried in a child, since a broken one may crash or hang.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use clap::Args;

use crate::libtorch::{self, VERSION};
use crate::support::{Result, read_toml, say, tools};

const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Args)]
pub struct Arguments {
    /// What must work; by default CUDA too, if the machine has an NVIDIA GPU
    #[arg(long, value_parser = ["cpu", "cuda"])]
    device: Option<String>,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let needs_cuda =
            self.device.as_ref().map_or(Path::new("/dev/nvidiactl").exists(), |kind| kind == "cuda");
        let compiler = env::var("CXX").unwrap_or_else(|_| "c++".to_owned());
        let loaded = load();
        let mut problems = 0;
        let mut report = |subject: &str, is_needed: bool, outcome: Result<String>| {
            problems += usize::from(is_needed && outcome.is_err());
            let verdict = if is_needed { "BROKEN" } else { "absent" };
            line(
                if outcome.is_ok() { "ok" } else { verdict },
                &format!("{subject}: {}", outcome.unwrap_or_else(|why| why)),
            );
        };
        // A host that only runs programs needs nothing to build them with.
        let builds = libtorch::from_variable().is_some()
            || libtorch::from_configuration().is_some()
            || Path::new("Cargo.toml").exists();
        report("cargo", builds, version_of("cargo", "install Rust with rustup"));
        report("C++ compiler", builds, version_of(&compiler, "install g++"));
        report("libtorch for builds", builds, for_builds());
        if depends_on_epochflow() {
            report("build script", libtorch_on_path().is_none(), build_script());
        }
        report(
            "libtorch for runs",
            true,
            loaded.clone().map(|directory| format!("{directory:?} loads and multiplies matrices")),
        );
        if let Ok(directory) = loaded
            && self.device.as_deref() != Some("cpu")
        {
            report("CUDA", needs_cuda, try_cuda(&directory));
        }
        match problems {
            0 => Ok(()),
            _ => Err("the set-up is broken; mend the lines marked BROKEN, from the first".to_owned()),
        }
    }
}

fn line(verdict: &str, text: &str) {
    let shown = |one: char| if one.is_control() { one.escape_default().collect() } else { String::from(one) };
    say(&format!("{verdict:<8}{}", text.chars().map(shown).collect::<String>()));
}

/// Returns the first line of `command --version`. The command may have arguments, as `CXX` may.
fn version_of(command: &str, cure: &str) -> Result<String> {
    let mut words = command.split_whitespace();
    let (lines, outcome) =
        run_to_end(Command::new(words.next().unwrap_or_default()).args(words).arg("--version"));
    outcome.map_err(|cause| format!("{command:?} does not run ({cause}); to build programs, {cure}"))?;
    Ok(lines.into_iter().next().unwrap_or_default())
}

fn for_builds() -> Result<String> {
    let own = libtorch::own();
    let good = match libtorch::check(own) {
        Ok(()) => format!("{own:?}"),
        Err(_) => format!("the `torch` directory that `pip install torch=={VERSION}` makes"),
    };
    let (directory, origin, cure) = match (libtorch::from_variable(), libtorch::from_configuration()) {
        (Some(directory), _) => {
            (directory, "the variable LIBTORCH".to_owned(), format!("unset it, or set it to {good}"))
        }
        (None, Some((directory, file))) => {
            (directory, format!("{file:?}"), format!("make it a link to {good}"))
        }
        (None, None) if Path::new("Cargo.toml").exists() => {
            return Err(format!(
                "this crate names none; set LIBTORCH to {good} under [env] in .cargo/config.toml"
            ));
        }
        (None, None) => {
            (own.to_owned(), "this program's build".to_owned(), format!("set LIBTORCH to {good}"))
        }
    };
    match libtorch::check(&directory) {
        Ok(()) => Ok(format!("{directory:?}, from {origin}")),
        Err(problem) => Err(format!("{directory:?}, from {origin}, {problem}; {cure}")),
    }
}

/// Returns whether the crate in the working directory depends on epochflow.
fn depends_on_epochflow() -> bool {
    read_toml("Cargo.toml")
        .is_some_and(|manifest| manifest.get("dependencies").and_then(|all| all.get("epochflow")).is_some())
}

fn build_script() -> Result<String> {
    match fs::read_to_string("build.rs") {
        Ok(text) if text.contains("rpath") => Ok("it records where libtorch is".to_owned()),
        _ => {
            Err("this crate's programs will not find libtorch; copy build.rs from a crate of `epochflow new`"
                .to_owned())
        }
    }
}

fn libtorch_on_path() -> Option<PathBuf> {
    env::split_paths(&env::var_os("LD_LIBRARY_PATH")?)
        .find(|path| ["libtorch_cpu.so", "libc10.so"].iter().any(|name| path.join(name).exists()))
}

/// Loads the libtorch that programs get here, and returns its directory.
fn load() -> Result<PathBuf> {
    let paths = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let first = libtorch_on_path();
    let cure = match (&first, libtorch::own()) {
        (Some(path), _) => format!(
            "take {path:?} off LD_LIBRARY_PATH, or put the `torch/lib` of a whole torch {VERSION} before it"
        ),
        (None, own) if own.is_dir() => format!("reinstall torch {VERSION} in {own:?}, with its dependencies"),
        (None, own) => format!(
            "the programs were built with {own:?}, which is not here: `pip install torch=={VERSION}`, and put its `torch/lib` on LD_LIBRARY_PATH"
        ),
    };
    let check_version = |lib: &Path| {
        let directory = lib.parent().unwrap_or(lib);
        match libtorch::other_version(directory) {
            Some(found) => Err(format!("{directory:?} has version {found:?}, not {VERSION}; {cure}")),
            None => Ok(directory.to_owned()),
        }
    };
    if let Some(lib) = &first {
        check_version(lib)?;
    }
    let (lines, outcome) = run_to_end(tools()?.args(["probe", "cpu"]));
    outcome.map_err(|cause| {
        let is_blamed =
            |path: &PathBuf| path.is_absolute() && cause.contains(&*path.join("lib").to_string_lossy());
        match env::split_paths(&paths).find(is_blamed) {
            Some(path) if first.is_none() => {
                format!("it does not work ({cause}); take {path:?} off LD_LIBRARY_PATH")
            }
            _ => format!("it does not work ({cause}); {cure}"),
        }
    })?;
    check_version(
        lines.first().and_then(|file| Path::new(file).parent()).unwrap_or(&libtorch::own().join("lib")),
    )
}

fn try_cuda(directory: &Path) -> Result<String> {
    let needed = libtorch::cuda(directory).map(|major| major.to_string());
    let (lines, outcome) = run_to_end(tools()?.args(["probe", "cuda"]).args(needed));
    lines.iter().for_each(|text| line("ok", text));
    outcome.map(|()| "--device cuda will work".to_owned())
}

/// Runs a program to its end. Returns the lines that it printed, and its error message if it failed.
fn run_to_end(command: &mut Command) -> (Vec<String>, Result<()>) {
    let mut run = || -> std::io::Result<_> {
        let [out, err] = [tempfile::tempfile()?, tempfile::tempfile()?];
        let mut child =
            command.stdin(Stdio::null()).stdout(out.try_clone()?).stderr(err.try_clone()?).spawn()?;
        let started = Instant::now();
        while child.try_wait()?.is_none() && started.elapsed() < TIMEOUT {
            thread::sleep(Duration::from_millis(10));
        }
        let status = child.try_wait()?;
        let _ = child.kill();
        let [out, err] = [out, err].map(|mut file| {
            let mut bytes = Vec::new();
            let _ = file.rewind().and_then(|()| file.read_to_end(&mut bytes));
            String::from_utf8_lossy(&bytes).lines().map(str::to_owned).collect::<Vec<_>>()
        });
        let ours = err.iter().find_map(|line| line.strip_prefix("error: "));
        let message = ours.or(err.last().map(String::as_str)).map(str::to_owned);
        Ok((
            out,
            match status {
                Some(status) if status.success() => Ok(()),
                Some(status) => Err(message.unwrap_or_else(|| format!("it ended with {status}"))),
                None => Err(format!("it did not end within {TIMEOUT:?}")),
            },
        ))
    };
    run().unwrap_or_else(|cause| (Vec::new(), Err(cause.to_string())))
}
