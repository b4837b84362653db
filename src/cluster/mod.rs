//! Starting workers, connecting processes, and ending all of them when one fails.

mod arguments;
mod control;
mod duplicates;
mod execute;
mod greeting;
mod group;
pub(crate) mod hostfile;
mod join;
pub(crate) mod launched;
mod meeting;
mod membership;
mod mesh;

mod process;
pub(crate) mod schedulers;
mod stalls;
mod tracing;
mod traffic;

pub use arguments::Cluster;
pub(crate) use arguments::parse_arguments;
pub(crate) use group::Group;
pub(crate) use membership::{MOST_PROCESSES, Topology};
pub(crate) use mesh::{Letter, Subject, Tag, Wire};

pub(crate) use process::Process;
pub(crate) use stalls::Activity;
