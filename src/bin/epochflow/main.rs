//! The `epochflow` command.
//!
//! It does not use the library, and so does not link libtorch: `doctor` must start where libtorch does
//! not load. The subcommands that need the library are in `epochflow-tools`, beside this program.

#![forbid(unsafe_code)]

mod doctor;
mod import;
mod libtorch;
mod new;
mod source;
mod support;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use clap::{Args, Parser};

use crate::support::tools;

/// Tools for epochflow's crates, data and runs.
#[derive(Parser)]
#[command(name = "epochflow", version)]
enum Subcommand {
    /// Make a crate with a pipeline that runs, to start your own from
    New(new::Arguments),
    /// Check libtorch, the compilers and CUDA, and say how to mend what is broken
    Doctor(doctor::Arguments),
    /// Turn a Hugging Face model into a folder that `finetune` and `nn::Exported` train
    Import(import::Arguments),
    /// Show the format, columns, rows and blocks of data, and how well a buffer would shuffle it
    Inspect(PassedOn),
    /// Start a program's processes, here or over ssh, and again after a failure
    Launch(PassedOn),
    /// Show each epoch's verdict, or the files and rows of one step
    Audit(PassedOn),
    /// Write an HTML page of one run, or of several side by side
    Report(PassedOn),
}

#[derive(Args)]
#[command(disable_help_flag = true)]
struct PassedOn {
    /// Give --help to see them
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

fn main() -> ExitCode {
    let mut words: Vec<_> = std::env::args_os().collect();
    // Only the tools know their own flags.
    if let [_, help, subcommand] = &mut words[..]
        && help == "help"
        && subcommand != "help"
    {
        *help = std::mem::replace(subcommand, "--help".into());
    }
    let outcome = match Subcommand::parse_from(&words) {
        Subcommand::New(arguments) => arguments.run(),
        Subcommand::Doctor(arguments) => arguments.run(),
        Subcommand::Import(arguments) => arguments.run(),
        // The arguments are passed on as they were typed, since parsing drops a `--`.
        _ => tools().and_then(|mut tools| Err(tools.args(&words[1..]).exec().to_string())),
    };
    let Err(message) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "error: {message}");
    ExitCode::from(2)
}
