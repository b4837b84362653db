//! Starting workers, connecting processes, their collectives, and ending all of them when one fails.

mod arguments;
mod context;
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
pub(crate) mod schedulers;
mod supervise;

pub use arguments::Cluster;
pub(crate) use arguments::parse_arguments;
pub(crate) use context::WorkerContext;
pub(crate) use group::{HostTensor, ProcessGroup};
pub(crate) use membership::{MOST_PROCESSES, Topology};
pub(crate) use mesh::{Message, MessageKind, MessageWriter, Sent, Tag};
pub(crate) use supervise::{Activity, Executor, Supervisor};
