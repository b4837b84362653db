//! The part of the `epochflow` command that needs libtorch.

fn main() {
    epochflow::command_line().unwrap_or_else(|error| error.exit());
}
