//! What the subcommands print.

use std::fmt::Display;
use std::io::Write;

use crate::error::printable;

/// Prints one line, whatever names and values are in it. A closed pipe ends the program quietly.
pub(super) fn say(text: impl Display) {
    if writeln!(std::io::stdout(), "{}", printable(&text.to_string()).replace('\n', "\\n")).is_err() {
        crate::exit::exit_now(0);
    }
}

/// Prints a line of the launcher's own among those of its processes.
pub(super) fn log_launch(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "[launch] {}", crate::error::printable(&text.to_string()));
}
