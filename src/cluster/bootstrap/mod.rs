//! Everything before the workers start: the arguments, this process's place, and connections to its peers.
//!
//! [`arguments`] and the [`schedulers`]' variables give a [`topology`]. Then [`join()`] connects every pair of
//! processes, at the addresses of a [`hostfile`] or after a [`rendezvous`] at process 0.

mod arguments;
mod connector;
mod flag_clashes;
mod handshake;
pub(crate) mod hostfile;
mod join;
pub(crate) mod launched;
mod rendezvous;
pub(crate) mod schedulers;
mod topology;

pub use arguments::Cluster;
pub(crate) use arguments::parse_arguments;
pub(super) use connector::Connections;
pub(crate) use flag_clashes::resolve_flag_clashes;
pub(super) use join::join;
pub(crate) use topology::{MOST_PROCESSES, Topology};
