//! The `epochflow` command: a look at data before a run, its launch, and a look at its samples and curves after it.

mod audit;
mod inspect;
mod launch;
mod lines;
mod report;

use std::fmt::Display;
use std::io::Write;

use clap::Parser;

use crate::Result;
use crate::error::printable;

/// Tools for epochflow's data and runs.
#[derive(Parser)]
#[command(name = "epochflow", version)]
enum Command {
    /// Show the format, columns, rows and blocks of data, and how well a buffer would shuffle it
    Inspect(Box<inspect::Arguments>),
    /// Show each epoch's verdict, or the files and rows of one step
    Audit(audit::Arguments),
    /// Start a program's processes, here or over ssh, and again after a failure
    Launch(launch::Arguments),
    /// Write an HTML page of one run, or of several side by side
    Report(report::Arguments),
}

/// The whole of the `epochflow` program.
pub fn command_line() -> Result<()> {
    match Command::parse() {
        Command::Inspect(arguments) => arguments.run(),
        Command::Audit(arguments) => arguments.run(),
        Command::Launch(arguments) => arguments.run(),
        Command::Report(arguments) => arguments.run(),
    }
}

/// One line, whatever names and values are in it. A closed pipe ends the program quietly.
fn say(text: impl Display) {
    if writeln!(std::io::stdout(), "{}", printable(&text.to_string()).replace('\n', "\\n")).is_err() {
        crate::device::exit_now(0);
    }
}
