//! What travels on the control links: heartbeats, the first error and diagnostics, but no collective.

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
