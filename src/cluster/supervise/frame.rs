//! What travels on the control links: heartbeats, the first error and diagnostics, but no collective.

use std::io::{self, Read, Write};

use crossbeam_channel::{Receiver, Sender, unbounded};
use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::cluster) enum Frame {
    Heartbeat,
    /// A warning for process 0 to print.
    Warning(String),
    /// Events for process 0 to write to the timeline.
    Events(String),
    /// The sender has failed. Nothing follows.
    Failed(Error),
    /// The sender's work is done. Nothing follows.
    Finished,
}

/// On the wire, a frame is its length as 8 bytes, little-endian, and then bincode.
impl Frame {
    pub(super) fn read(mut socket: impl Read) -> io::Result<Self> {
        let mut length = [0; 8];
        socket.read_exact(&mut length)?;
        let mut body = Vec::new();
        socket.take(u64::from_le_bytes(length)).read_to_end(&mut body)?;
        bincode::deserialize(&body).map_err(io::Error::other)
    }

    pub(super) fn write(&self, mut socket: impl Write) -> io::Result<()> {
        let body = bincode::serialize(self).map_err(io::Error::other)?;
        socket.write_all(&(body.len() as u64).to_le_bytes())?;
        socket.write_all(&body)
    }
}

/// A queue of frames for each other process, in their order.
///
/// The queues need no bound of their own: a timeline has a size limit, and warnings come at doubling intervals.
#[derive(Clone)]
pub(in crate::cluster) struct Outboxes(Vec<Sender<Frame>>);

impl Outboxes {
    pub(in crate::cluster) fn new(peers: usize) -> (Self, Vec<Receiver<Frame>>) {
        let (senders, receivers) = (0..peers).map(|_| unbounded()).unzip();
        (Self(senders), receivers)
    }

    pub(super) fn peers(&self) -> usize {
        self.0.len()
    }

    pub(super) fn send_to_all(&self, frame: &Frame) {
        for outbox in &self.0 {
            // A link that has ended has reported why.
            let _ = outbox.send(frame.clone());
        }
    }

    /// Only the other processes may call this.
    pub(super) fn send_to_process_0(&self, frame: Frame) {
        // A link that has ended has reported why.
        let _ = self.0[0].send(frame);
    }
}

#[cfg(test)]
mod tests {
    use epochflow_core::fuzz::fuzz;

    use super::*;

    #[test]
    fn fuzz_control_frames() {
        for frame in [Frame::Warning("slow".to_owned()), Frame::Failed(Error::user("wrong").at_row(3))] {
            let mut whole = Vec::new();
            frame.write(&mut whole).unwrap();
            fuzz("a control frame", &whole, |bytes| Frame::read(bytes).is_ok());
        }
    }
}
