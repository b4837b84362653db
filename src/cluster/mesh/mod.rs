//! The transport under the process group: one TCP connection to each other process.
//!
//! Rows have Timely's connections, so they never queue ahead of gradients. Each connection has a thread
//! that sends and one that always reads, so no sender waits for anything but the network.

mod connections;
mod frame;
mod inbox;
mod traffic;
mod zeros;

pub(super) use connections::Mesh;
pub(super) use frame::WORLD_CHANNEL;
pub(crate) use frame::{Listener, Message, MessageKind, MessageReader, MessageWriter, Tag};
pub(super) use inbox::Payload;
pub(crate) use traffic::Sent;
