//! Where messages wait for their threads, and threads for their messages.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{Letter, Tag};
use crate::{Error, Result};

/// A core that has gone idle is slow to come back, in a virtual machine above all. So a worker with a
/// core of its own waits this long by offering it to other threads, before it sleeps.
const YIELDING: Duration = Duration::from_millis(3);

pub(in crate::cluster) enum Mail {
    Letter(Letter),
    Local(Arc<dyn Any + Send + Sync>),
}

/// With the process that it comes from.
type Key = (Tag, usize);

/// It holds at most two steps' messages, since no process can be further ahead.
pub(in crate::cluster) struct Inbox {
    state: Mutex<State>,
    yields: bool,
}

#[derive(Default)]
struct State {
    mail: BTreeMap<Key, Mail>,
    waiters: BTreeMap<Key, Thread>,
    /// The processes that can send no more.
    gone: BTreeSet<usize>,
    closed: bool,
}

impl Inbox {
    pub(super) fn new(workers_on_host: usize) -> Self {
        Self {
            state: Mutex::default(),
            yields: thread::available_parallelism().is_ok_and(|cores| workers_on_host <= cores.get()),
        }
    }

    pub(in crate::cluster) fn deliver(&self, key: Key, mail: Mail) {
        let waiter = {
            let mut state = self.state.lock().unwrap();
            state.mail.insert(key, mail);
            state.waiters.remove(&key)
        };
        waiter.iter().for_each(Thread::unpark);
    }

    /// The control links bound the wait: a peer that dies or falls silent closes the inbox.
    pub(in crate::cluster) fn take(&self, key: Key) -> Result<Mail> {
        let started = Instant::now();
        loop {
            let mut state = self.state.lock().unwrap();
            if let Some(mail) = state.mail.remove(&key) {
                return Ok(mail);
            }
            if state.closed {
                return Err(Error::cluster("the run was abandoned"));
            }
            if state.gone.contains(&key.1) {
                return Err(Error::cluster(format!(
                    "the connection to process {} broke; check the network",
                    key.1
                )));
            }
            let sleeps = !self.yields || started.elapsed() > YIELDING;
            state.waiters.extend(sleeps.then(|| (key, thread::current())));
            drop(state);
            if sleeps { thread::park() } else { thread::yield_now() }
        }
    }

    /// This is an error only for a thread that still needs something of `peer`.
    pub(super) fn lose(&self, peer: usize) {
        self.end(|state| _ = state.gone.insert(peer));
    }

    pub(in crate::cluster) fn close(&self) {
        self.end(|state| state.closed = true);
    }

    fn end(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock().unwrap();
        change(&mut state);
        state.waiters.values().for_each(Thread::unpark);
    }
}
