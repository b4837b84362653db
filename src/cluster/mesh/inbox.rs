//! Where messages wait for their threads, and threads for their messages.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::frame::{Message, Tag, WORLD_CHANNEL};
use crate::{Error, Result};

/// An idle core is slow to wake, above all in a virtual machine. So a worker with a core of its own
/// yields for this long before it sleeps.
const SPIN_TIME: Duration = Duration::from_millis(3);

pub(in crate::cluster) enum Payload {
    Remote(Message),
    Local(Arc<dyn Any + Send + Sync>),
}

/// A message's tag, and the process that it comes from.
type Key = (Tag, usize);

/// The inbox holds at most two steps' messages, since no process can be further ahead.
pub(in crate::cluster) struct Inbox {
    state: Mutex<State>,
    spins: bool,
}

#[derive(Default)]
struct State {
    payloads: BTreeMap<Key, Payload>,
    waiters: BTreeMap<Key, Thread>,
    /// The processes whose connection has ended.
    disconnected: BTreeSet<usize>,
    /// The processes whose workers have returned. Their other threads may still send, in other groups.
    finished: BTreeSet<usize>,
    is_closed: bool,
}

impl Inbox {
    pub(super) fn new(workers_on_host: usize) -> Self {
        Self {
            state: Mutex::default(),
            spins: thread::available_parallelism().is_ok_and(|cores| workers_on_host <= cores.get()),
        }
    }

    pub(in crate::cluster) fn deliver(&self, key: Key, payload: Payload) {
        let waiter = {
            let mut state = self.state.lock().unwrap();
            state.payloads.insert(key, payload);
            state.waiters.remove(&key)
        };
        if let Some(waiter) = waiter {
            waiter.unpark();
        }
    }

    /// Waits for a message. The control links bound the wait: a peer that dies or falls silent closes the inbox.
    pub(in crate::cluster) fn take(&self, key @ (tag, peer): Key) -> Result<Payload> {
        let started = Instant::now();
        loop {
            let mut state = self.state.lock().unwrap();
            if let Some(payload) = state.payloads.remove(&key) {
                return Ok(payload);
            }
            if state.is_closed {
                return Err(Error::cluster("the run was abandoned"));
            }
            if tag.channel == WORLD_CHANNEL && state.finished.contains(&peer) {
                return Err(Error::settings(format!(
                    "process {peer} ended before the others; run the same program on all"
                )));
            }
            if state.disconnected.contains(&peer) {
                return Err(Error::cluster(format!(
                    "the connection to process {peer} broke; check the network"
                )));
            }
            if self.spins && started.elapsed() <= SPIN_TIME {
                drop(state);
                thread::yield_now();
            } else {
                state.waiters.insert(key, thread::current());
                drop(state);
                thread::park();
            }
        }
    }

    /// This is an error only for a thread that still needs something of `peer`.
    pub(super) fn peer_disconnected(&self, peer: usize) {
        self.change_and_wake(|state| _ = state.disconnected.insert(peer));
    }

    pub(super) fn peer_finished(&self, peer: usize) {
        self.change_and_wake(|state| _ = state.finished.insert(peer));
    }

    pub(in crate::cluster) fn close(&self) {
        self.change_and_wake(|state| state.is_closed = true);
    }

    fn change_and_wake(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock().unwrap();
        change(&mut state);
        state.waiters.values().for_each(Thread::unpark);
    }
}
