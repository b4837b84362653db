//! What the subcommands share.

use std::io::Write;
use std::path::Path;
use std::process::Command;

/// The error says what, where and what to do.
pub type Result<T> = std::result::Result<T, String>;

/// Returns the command that starts `epochflow-tools`.
pub fn tools() -> Result<Command> {
    let own = std::env::current_exe().map_err(|cause| format!("cannot find this program's file: {cause}"))?;
    match own.with_file_name("epochflow-tools") {
        path if path.is_file() => Ok(Command::new(path)),
        path => Err(format!("{path:?} is missing; copy it beside this program, as `make install` does")),
    }
}

/// Prints a line. A closed pipe is no error.
pub fn say(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// Returns `None` if the file is missing or is not TOML.
pub fn read_toml(file: impl AsRef<Path>) -> Option<toml::Table> {
    std::fs::read_to_string(file).ok()?.parse().ok()
}
