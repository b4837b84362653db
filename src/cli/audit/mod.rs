//! `epochflow audit`: the run's own verdicts, checked again against its sample log if it has one.

mod command;
mod files;
mod samples;

pub(super) use command::Arguments;
