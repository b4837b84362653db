//! Starting workers, connecting processes, and ending all of them when one fails.

mod arguments;
mod control;
mod execute;
mod join;
mod panics;
mod process;

pub use arguments::Cluster;
pub(crate) use arguments::{Layout, parse_arguments};
pub(crate) use panics::catch;
pub(crate) use process::Process;
