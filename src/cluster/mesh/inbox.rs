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
    /// The threads that wait for something that a listener does.
    watchers: Vec<Thread>,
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
        let register = |state: &mut State| drop(state.waiters.insert(key, thread::current()));
        self.wait(tag.channel, peer, |state| state.payloads.remove(&key), register)
    }

    pub(in crate::cluster) fn has(&self, key: Key) -> bool {
        self.state.lock().unwrap().payloads.contains_key(&key)
    }

    /// Waits as [`take`](Self::take) does, until a listener has made `is_done` true with a message from `peer`.
    pub(in crate::cluster) fn wait_until(
        &self,
        channel: u64,
        peer: usize,
        is_done: impl Fn() -> bool,
    ) -> Result<()> {
        self.wait(channel, peer, |_| is_done().then_some(()), |state| state.watchers.push(thread::current()))
    }

    pub(super) fn wake_watchers(&self) {
        let watchers = std::mem::take(&mut self.state.lock().unwrap().watchers);
        watchers.iter().for_each(Thread::unpark);
    }

    /// `register` notes that this thread is to be woken.
    fn wait<T>(
        &self,
        channel: u64,
        peer: usize,
        poll: impl Fn(&mut State) -> Option<T>,
        register: impl Fn(&mut State),
    ) -> Result<T> {
        let started = Instant::now();
        loop {
            let mut state = self.state.lock().unwrap();
            if let Some(result) = poll(&mut state) {
                return Ok(result);
            }
            if state.is_closed {
                return Err(Error::cluster("the run was abandoned"));
            }
            if channel == WORLD_CHANNEL && state.finished.contains(&peer) {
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
                register(&mut state);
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
        state.waiters.values().chain(&state.watchers).for_each(Thread::unpark);
    }
}
