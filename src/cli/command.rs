//! The command line of `epochflow-tools`.

use clap::Parser;

use super::{audit, inspect, launch, probe, report};
use crate::Result;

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

/// Runs the whole of the `epochflow-tools` program. It is no part of the public API.
pub fn command_line() -> Result<()> {
    match Command::parse() {
        Command::Inspect(arguments) => arguments.run(),
        Command::Audit(arguments) => arguments.run(),
        Command::Launch(arguments) => arguments.run(),
        Command::Report(arguments) => arguments.run(),
        Command::Probe(arguments) => arguments.run(),
    }
}
