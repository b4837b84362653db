//! Starting workers, connecting processes, and ending all of them when one fails.

mod bootstrap;
mod control;
mod execute;
mod group;
mod mesh;
pub(crate) mod proc_status;
mod process;
pub(crate) mod signals;
mod sockets;
mod stalls;
mod tracing;
mod traffic;

pub use bootstrap::Cluster;
pub(crate) use bootstrap::{
    MOST_PROCESSES, Topology, hostfile, launched, parse_arguments, resolve_flag_clashes, schedulers,
};
pub(crate) use group::Group;
pub(crate) use mesh::{Letter, Subject, Tag, Wire};
pub(crate) use process::Process;
pub(crate) use stalls::Activity;
