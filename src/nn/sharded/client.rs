//! Sends requests to the processes that hold other rows, and matches their replies.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::server::{Operation, Request};
use crate::Result;
use crate::cluster::{Listener, MessageKind, MessageReader, ProcessGroup};

pub(super) struct Client {
    pub(super) group: Arc<ProcessGroup>,
    requests: AtomicU64,
    /// The replies that have yet to come, by their request's number.
    awaited: Mutex<BTreeMap<u64, Weak<Reply>>>,
}

/// Any number of threads may wait for a reply. One that is dropped is thrown away when it comes.
pub(super) struct Reply {
    process: usize,
    floats: OnceLock<Vec<f32>>,
}

impl Reply {
    pub(super) fn expected_from(process: usize) -> Arc<Self> {
        Arc::new(Self { process, floats: OnceLock::new() })
    }

    /// The reply must have been [waited for](Client::wait_for).
    pub(super) fn floats(&self) -> &[f32] {
        self.floats.get().expect("the reply has come")
    }
}

impl Client {
    pub(super) fn start(group: Arc<ProcessGroup>) -> Arc<Self> {
        let client = Arc::new(Self { group, requests: AtomicU64::new(0), awaited: Mutex::default() });
        client.group.listen(MessageKind::TableReply, &client);
        client
    }

    /// Returns at once. The holder answers when it has taken `steps`.
    pub(super) fn ask(&self, reply: &Arc<Reply>, steps: u64, operation: Operation, floats: Vec<f32>) {
        let number = self.requests.fetch_add(1, Relaxed);
        self.awaited.lock().unwrap().insert(number, Arc::downgrade(reply));
        let tag = self.group.tag(MessageKind::TableRequest, 0, 0);
        let request = Request { number, steps, operation };
        self.group.send_first(reply.process, move |writer| writer.send(tag, &request, &[&floats]));
    }

    pub(super) fn wait_for(&self, reply: &Reply) -> Result<()> {
        let has_come = || reply.floats.get().is_some();
        if has_come() { Ok(()) } else { self.group.wait_until(reply.process, has_come) }
    }
}

impl Listener for Client {
    fn receive(self: Arc<Self>, _: usize, message: &mut MessageReader) -> io::Result<()> {
        let awaited = self.awaited.lock().unwrap().remove(&message.metadata()?);
        if let Some(reply) = awaited.ok_or(io::ErrorKind::InvalidData)?.upgrade() {
            let _ = reply.floats.set(message.read_rest()?);
        }
        Ok(())
    }
}
