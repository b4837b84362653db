//! `epochflow launch`: starts a program's processes, and starts them again when one fails or the hosts change.

mod arguments;
mod child;
mod hosts;
mod launcher;
mod outcome;
mod ssh;
mod watch;

pub(super) use arguments::Arguments;
