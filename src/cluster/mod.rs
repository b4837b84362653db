//! Starting workers, connecting processes, their collectives, and ending all of them when one fails.

mod bootstrap;
mod comm_thread;
mod context;
mod execute;
mod group;
mod mesh;
pub(crate) mod proc_status;
mod sockets;
mod supervise;
mod warnings;

pub use bootstrap::Cluster;
pub(crate) use bootstrap::{
    MOST_PROCESSES, Topology, hostfile, launched, parse_arguments, resolve_flag_clashes, schedulers,
};
pub(crate) use comm_thread::CommThread;
pub(crate) use context::WorkerContext;
pub(crate) use group::{HostTensor, ProcessGroup};
pub(crate) use mesh::{Listener, Message, MessageKind, MessageReader, MessageWriter, Sent, Tag};
pub(crate) use supervise::{Activity, Executor, Supervisor};
