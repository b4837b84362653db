//! The subcommands of `epochflow` that need the library: a look at data before a run, its launch, and a look at its samples and curves after it.

mod audit;
mod inspect;
mod launch;
mod lines;
mod probe;
mod report;

use std::fmt::Display;
use std::io::Write;

use clap::Parser;

use crate::Result;
use crate::error::printable;

/// Run this through the `epochflow` program, whose help describes it.
#[derive(Parser)]
#[command(name = "epochflow", bin_name = "epochflow", version)]
enum Command {
    Inspect(Box<inspect::Arguments>),
    Audit(audit::Arguments),
    Launch(launch::Arguments),
    Report(report::Arguments),
    #[command(hide = true)]
    Probe(probe::Arguments),
}

/// The whole of the `epochflow-tools` program. It is no part of the public API.
pub fn command_line() -> Result<()> {
    match Command::parse() {
        Command::Inspect(arguments) => arguments.run(),
        Command::Audit(arguments) => arguments.run(),
        Command::Launch(arguments) => arguments.run(),
        Command::Report(arguments) => arguments.run(),
        Command::Probe(arguments) => arguments.run(),
    }
}

/// One line, whatever names and values are in it. A closed pipe ends the program quietly.
fn say(text: impl Display) {
    if writeln!(std::io::stdout(), "{}", printable(&text.to_string()).replace('\n', "\\n")).is_err() {
        crate::exit::exit_now(0);
    }
}
