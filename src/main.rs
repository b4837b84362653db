//! The `epochflow` command.

fn main() {
    epochflow::command_line().unwrap_or_else(|error| error.exit());
}
