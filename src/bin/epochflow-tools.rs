//! The part of the `epochflow` command that needs libtorch.

#![forbid(unsafe_code)]

fn main() {
    epochflow::command_line().unwrap_or_else(|error| error.exit());
}
