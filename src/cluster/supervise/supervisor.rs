//! A process's first error, and the threads that must end with it.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, select_biased};

use super::frame::{Frame, Outboxes};
use crate::panics::{Aborted, catch};
use crate::timeline::Track;
use crate::{Error, ErrorKind, Result};

/// A broken connection is a symptom. This is how long its cause may take to come by a control link.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Supervisor {
    /// The longest wait for a peer to join or to show life.
    pub(in crate::cluster) timeout: Duration,
    /// Cancellation channel. It carries no messages, and disconnects when the run fails.
    cancelled: Receiver<()>,
    outboxes: Outboxes,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    failure: Option<Error>,
    /// The other end of the cancellation channel, until the run fails.
    running: Option<Sender<()>>,
    hooks: BTreeMap<u64, Box<dyn Fn() + Send>>,
    threads: usize,
    finished_peers: usize,
}

/// Keeps a function registered with [`Supervisor::on_failure`] until it is dropped.
#[must_use]
pub(crate) struct FailureHook {
    supervisor: Arc<Supervisor>,
    key: u64,
}

impl FailureHook {
    /// Unwinds this thread if the run has failed.
    pub(crate) fn abort_if_failed(&self) {
        self.supervisor.or_abort(self.supervisor.check());
    }
}

impl Drop for FailureHook {
    fn drop(&mut self) {
        self.supervisor.state().hooks.remove(&self.key);
    }
}

impl Supervisor {
    pub(in crate::cluster) fn new(timeout: Duration, outboxes: Outboxes) -> Self {
        let (running, cancelled) = crossbeam_channel::bounded(0);
        let state = Mutex::new(State { running: Some(running), ..State::default() });
        Self { timeout, cancelled, outboxes, state, changed: Condvar::new() }
    }

    /// Ends the run on every process, unless it has failed already.
    pub(crate) fn fail(&self, error: Error) {
        let mut state = self.state();
        if state.failure.is_none() {
            self.outboxes.send_to_all(&Frame::Failed(error.clone()));
            state.failure = Some(error);
            state.running = None;
            state.hooks.values().for_each(|hook| hook());
            self.changed.notify_all();
        }
    }

    /// Returns the run's error, if it has failed.
    pub(crate) fn check(&self) -> Result<()> {
        self.state().failure.clone().map_or(Ok(()), Err)
    }

    /// Returns the value. An error ends the run and unwinds this thread.
    pub(crate) fn or_abort<T>(&self, result: Result<T>) -> T {
        result.unwrap_or_else(|error| {
            self.report(error);
            resume_unwind(Box::new(Aborted))
        })
    }

    /// Waits for the next message from another thread, unless the run fails first.
    pub(crate) fn wait_for<T>(&self, messages: &Receiver<T>) -> Result<T> {
        let message = select_biased! {
            recv(messages) -> message => message.ok(),
            recv(self.cancelled) -> _ => None,
        };
        message.ok_or_else(|| Error::cluster("the run was abandoned"))
    }

    /// Calls `hook` when the run fails, or at once if it has failed.
    pub(crate) fn on_failure(self: &Arc<Self>, hook: impl Fn() + Send + 'static) -> FailureHook {
        let mut state = self.state();
        if state.failure.is_some() {
            hook();
        }
        let key = state.hooks.last_key_value().map_or(0, |(last, _)| last + 1);
        state.hooks.insert(key, Box::new(hook));
        FailureHook { supervisor: self.clone(), key }
    }

    /// Starts a thread that the process waits for, and whose error or panic ends the run.
    pub(crate) fn spawn(self: &Arc<Self>, name: &str, work: impl FnOnce() -> Result<()> + Send + 'static) {
        let supervisor = self.clone();
        let track = Track::beside_current(name);
        self.state().threads += 1;
        let spawned = thread::Builder::new().name(name.to_owned()).spawn(move || {
            if let Some(track) = track {
                track.enter();
            }
            supervisor.supervise(work);
            supervisor.update(|state| state.threads -= 1);
        });
        if let Err(cause) = spawned {
            self.fail(Error::from(cause).within("cannot start a thread"));
            self.update(|state| state.threads -= 1);
        }
    }

    /// Runs `work` on this thread. Its error or panic ends the run.
    pub(in crate::cluster) fn supervise(&self, work: impl FnOnce() -> Result<()>) {
        if let Err(error) = catch(work) {
            self.report(error);
        }
    }

    /// Waits until all threads of this process have ended, or the run has failed.
    pub(in crate::cluster) fn join_threads(&self) -> Result<()> {
        self.wait_until(|state| state.threads == 0)
    }

    /// Tells the other processes that this one has finished, and waits until they have too.
    pub(in crate::cluster) fn join_peers(&self) -> Result<()> {
        self.outboxes.send_to_all(&Frame::Finished);
        self.wait_until(|state| state.finished_peers == self.outboxes.peers())
    }

    /// Gives the threads some time to end after a failure. A thread in the user's code may never end.
    pub(in crate::cluster) fn wait_for_threads(&self, longest: Duration) {
        drop(self.changed.wait_timeout_while(self.state(), longest, |state| state.threads > 0));
    }

    pub(super) fn peer_finished(&self) {
        self.update(|state| state.finished_peers += 1);
    }

    /// Like [`fail`](Self::fail), but lets the cause of a broken connection come first.
    pub(in crate::cluster) fn report(&self, error: Error) {
        if error.kind() == ErrorKind::Cluster {
            let is_running = |state: &mut State| state.failure.is_none();
            drop(self.changed.wait_timeout_while(self.state(), WAIT_FOR_CAUSE, is_running));
        }
        self.fail(error);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changed.notify_all();
    }

    fn wait_until(&self, done: impl Fn(&State) -> bool) -> Result<()> {
        let is_waiting = |state: &mut State| state.failure.is_none() && !done(state);
        self.changed.wait_while(self.state(), is_waiting).unwrap().failure.clone().map_or(Ok(()), Err)
    }
}
