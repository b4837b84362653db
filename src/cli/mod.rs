//! The subcommands of `epochflow` that need the library.
//!
//! They inspect data before a run, launch it, and show its samples and curves afterwards.

mod audit;
mod check;
mod command;
mod inspect;
mod launch;
mod lines;
mod output;
mod probe;
mod report;

pub use command::command_line;
