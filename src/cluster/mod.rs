//! Starting workers, connecting processes, and ending all of them when one fails.

mod arguments;
mod control;
mod execute;
mod greeting;
pub(crate) mod hostfile;
mod join;
pub(crate) mod launched;
mod meeting;
mod membership;
mod panics;
mod process;
pub(crate) mod schedulers;
mod stalls;

pub use arguments::Cluster;
pub(crate) use arguments::parse_arguments;
pub(crate) use membership::{Layout, MOST_PROCESSES};
pub(crate) use panics::catch;
pub(crate) use process::Process;
pub(crate) use stalls::Activity;
