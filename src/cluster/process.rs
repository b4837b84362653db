//! What the threads of one process share: the first error, and the way to the other processes.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::resume_unwind;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender, select_biased};
use serde::Serialize;
use serde::de::DeserializeOwned;
use timely::worker::Worker;

use super::control::Frame;
use super::mesh::Mesh;
use super::stalls::{self, Activities, Activity};
use super::tracing::{self, Tracing};
use super::{Cluster, Topology};
use crate::panics::{Aborted, catch};
use crate::timeline::Track;
use crate::{Error, ErrorKind, Result};

/// The key of the process in Timely's worker configuration.
pub(super) const REGISTRY_KEY: &str = "epochflow";
/// A broken data link is a symptom. This is how long its cause may take to come by a control link.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(2);

type Shared = Arc<OnceLock<Result<Arc<dyn Any + Send + Sync>>>>;

pub(crate) struct Process {
    pub(crate) topology: Topology,
    pub(crate) activities: Activities,
    /// The longest wait for a peer to join or to show life.
    pub(crate) patience: Duration,
    pub(super) mesh: Arc<Mesh>,
    pub(super) tracing: Option<Tracing>,
    /// Nothing comes through it, and it ends when the run fails.
    failed: Receiver<()>,
    /// For each worker of this process, its Timely thread.
    stepping: Vec<Arc<Activity>>,
    quiet: bool,
    /// One for each peer. They hold a frame for each exchange, and exchanges wait for one another.
    outboxes: Vec<Sender<Frame>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    failure: Option<Error>,
    running: Option<Sender<()>>,
    timeline_is_full: bool,
    wakers: BTreeMap<u64, Box<dyn Fn() + Send>>,
    threads: usize,
    finished: BTreeSet<usize>,
    inbox: BTreeMap<(String, usize), Bytes>,
    /// With the number of workers that have come for each.
    shared: BTreeMap<String, (Shared, usize)>,
}

#[must_use]
pub(crate) struct Watch(Arc<Process>, u64);

impl Watch {
    /// Ends this thread if the run has failed.
    pub(crate) fn abort_if_failed(&self) {
        self.0.or_abort(self.0.check());
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.state().wakers.remove(&self.1);
    }
}

impl Process {
    pub(super) fn new(
        topology: Topology,
        outboxes: Vec<Sender<Frame>>,
        mesh: Arc<Mesh>,
        tracing: Option<Tracing>,
        cluster: &Cluster,
    ) -> Self {
        let (running, failed) = crossbeam_channel::bounded(0);
        let (activities, first) = (Activities::default(), topology.process * topology.workers);
        let stepping = (first..first + topology.workers)
            .map(|worker| activities.add(worker, "an operator on Timely's thread"))
            .collect();
        Self {
            topology,
            activities,
            stepping,
            quiet: cluster.quiet,
            patience: cluster.peer_timeout(),
            mesh,
            tracing,
            failed,
            outboxes,
            state: Mutex::new(State { running: Some(running), ..State::default() }),
            changed: Condvar::new(),
        }
    }

    /// The process of a worker that [`Cluster::execute`](crate::Cluster::execute) started.
    pub(crate) fn of(worker: &Worker) -> Option<Arc<Self>> {
        worker.config().get::<Arc<Self>>(REGISTRY_KEY).cloned()
    }

    /// What the Timely thread of a worker of this process does.
    pub(crate) fn stepping(&self, worker: usize) -> &Arc<Activity> {
        &self.stepping[worker % self.topology.workers]
    }

    /// One step, or a short sleep. A step that takes long gets a warning.
    pub(crate) fn step(&self, worker: &mut Worker) {
        self.stepping(worker.index()).during(|| worker.step_or_park(Some(Duration::from_secs(1))));
    }

    /// Here, and on process 0.
    pub(super) fn warn(&self, text: String) {
        self.show(&text);
        if self.topology.process > 0 {
            // A link that has ended has said why.
            let _ = self.outboxes[0].send(Frame::Warning(text));
        }
    }

    pub(super) fn show(&self, warning: &str) {
        if !self.quiet {
            stalls::warn(warning);
        }
    }

    /// Passes the timeline's new events on to process 0.
    pub(super) fn flush_events(&self) {
        let Some((events, is_full)) = self.tracing.as_ref().map(|tracing| tracing.timeline.take()) else {
            return;
        };
        if self.topology.process == 0 {
            self.write_events(&events);
        } else if !events.is_empty() {
            // A link that has ended has said why.
            let _ = self.outboxes[0].send(Frame::Events(events));
        }
        if is_full && !std::mem::replace(&mut self.state().timeline_is_full, true) {
            self.show(&format!(
                "the timeline ends here, at {} MiB, and the run goes on",
                tracing::MOST_BYTES >> 20
            ));
        }
    }

    pub(super) fn write_events(&self, events: &str) {
        if let Some(Err(error)) = self.tracing.as_ref().map(|tracing| tracing.write(events)) {
            self.show(&format!("{error}; the run goes on without it"));
        }
    }

    /// So far: all bytes, those of gradients and weights, and the messages.
    pub(crate) fn sent(&self) -> [u64; 3] {
        self.mesh.traffic.sent()
    }

    /// The next message from another thread, unless the run fails first.
    pub(crate) fn wait_for<T>(&self, messages: &Receiver<T>) -> Result<T> {
        let message = select_biased! {
            recv(messages) -> message => message.ok(),
            recv(self.failed) -> _ => None,
        };
        message.ok_or_else(|| Error::cluster("the run was abandoned"))
    }

    /// Ends the run on every process, unless it has failed already.
    pub(crate) fn fail(&self, error: Error) {
        let mut state = self.state();
        if state.failure.is_none() {
            self.send(&Frame::Failed(error.clone()));
            (state.failure, state.running) = (Some(error), None);
            self.mesh.inbox.close();
            state.wakers.values().for_each(|wake| wake());
            self.changed.notify_all();
        }
    }

    /// The value, or else the end of the run and of this thread.
    pub(crate) fn or_abort<T>(&self, result: Result<T>) -> T {
        result.unwrap_or_else(|error| {
            self.fail(error);
            resume_unwind(Box::new(Aborted))
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.state().failure.clone().map_or(Ok(()), Err)
    }

    /// Has `wake` called when the run fails, for as long as the result is kept.
    pub(crate) fn on_failure(self: &Arc<Self>, wake: impl Fn() + Send + 'static) -> Watch {
        let wakers = &mut self.state().wakers;
        let key = wakers.last_key_value().map_or(0, |(last, _)| last + 1);
        wakers.insert(key, Box::new(wake));
        Watch(self.clone(), key)
    }

    /// Starts a thread that the process waits for, and whose error or panic ends the run.
    pub(crate) fn spawn(self: &Arc<Self>, name: &str, work: impl FnOnce() -> Result<()> + Send + 'static) {
        let (process, track) = (self.clone(), Track::beside_current(name));
        self.state().threads += 1;
        let spawned = thread::Builder::new().name(name.to_owned()).spawn(move || {
            track.into_iter().for_each(Track::enter);
            process.supervise(work);
            process.update(|state| state.threads -= 1);
        });
        if let Err(cause) = spawned {
            self.fail(Error::from(cause).within("cannot start a thread"));
            self.update(|state| state.threads -= 1);
        }
    }

    pub(super) fn supervise(&self, work: impl FnOnce() -> Result<()>) {
        if let Err(error) = catch(work) {
            if error.kind() == ErrorKind::Cluster {
                let running = |state: &mut State| state.failure.is_none();
                drop(self.changed.wait_timeout_while(self.state(), WAIT_FOR_CAUSE, running));
            }
            self.fail(error);
        }
    }

    /// One value for all workers of this process, each of which must ask once. The first makes it.
    pub(crate) fn share<T: Clone + Send + Sync + 'static>(
        &self,
        topic: &str,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let cell = {
            let mut state = self.state();
            let (cell, asked) = state.shared.entry(topic.to_owned()).or_default();
            *asked += 1;
            let cell = cell.clone();
            if *asked == self.topology.workers {
                state.shared.remove(topic);
            }
            cell
        };
        let made = cell.get_or_init(|| Ok(Arc::new(catch(make)?))).clone()?;
        Ok(made.downcast_ref::<T>().expect("a topic has one type").clone())
    }

    /// Every process's value for `topic`, in their order. One thread of each must call it.
    ///
    /// The control links bound the wait: a peer that dies or falls silent ends it.
    pub(crate) fn all_gather(&self, topic: &str, value: Bytes) -> Result<Vec<Bytes>> {
        self.post(topic, value);
        (0..self.topology.processes).map(|peer| self.receive(topic, peer)).collect()
    }

    /// Sends `value` to all processes, this one too. Each must [`receive`](Self::receive) it once.
    pub(crate) fn post(&self, topic: &str, value: Bytes) {
        self.send(&Frame::Post { topic: topic.to_owned(), value: value.clone() });
        self.deliver(topic.to_owned(), self.topology.process, value);
    }

    pub(crate) fn receive(&self, topic: &str, peer: usize) -> Result<Bytes> {
        let key = (topic.to_owned(), peer);
        let mut state =
            self.wait_until(|state| state.inbox.contains_key(&key) || state.finished.contains(&peer))?;
        state.inbox.remove(&key).ok_or_else(|| {
            Error::settings(format!("process {peer} ended without its {topic}; run the same program on all"))
        })
    }

    /// Checks that all processes have the same named values. One thread of each must call it.
    pub(crate) fn agree(&self, topic: &str, values: &[(String, String)]) -> Result<()> {
        let encoded = bincode::serialize(values).map_err(Error::cluster)?;
        let decode = |bytes: Bytes| bincode::deserialize(&bytes).map_err(Error::cluster);
        let all = self.all_gather(topic, encoded.into())?.into_iter().map(decode);
        let all: Vec<BTreeMap<String, String>> = all.collect::<Result<_>>()?;
        for (peer, theirs) in all.iter().enumerate() {
            let mut names = values.iter().map(|(name, _)| name).chain(all[0].keys()).chain(theirs.keys());
            if let Some(name) = names.find(|&name| all[0].get(name) != theirs.get(name)) {
                let [first, other] =
                    [&all[0], theirs].map(|values| values.get(name).map_or("absent", String::as_str));
                return Err(Error::settings(format!(
                    "{name} is {first} on process 0 but {other} on process {peer}; \
                     start all with the same program, flags and files"
                )));
            }
        }
        Ok(())
    }

    /// Process 0's value, on all workers of all processes, each of which must ask once.
    pub(crate) fn broadcast<T: Clone + Send + Sync + Serialize + DeserializeOwned + 'static>(
        &self,
        topic: &str,
        own: impl FnOnce() -> T,
    ) -> Result<T> {
        self.share(topic, || {
            if self.topology.processes == 1 {
                return Ok(own());
            }
            let own = bincode::serialize(&own()).map_err(Error::cluster)?;
            bincode::deserialize(&self.all_gather(topic, own.into())?[0]).map_err(Error::cluster)
        })
    }

    pub(super) fn deliver(&self, topic: String, peer: usize, value: Bytes) {
        self.update(|state| drop(state.inbox.insert((topic, peer), value)));
    }

    pub(super) fn peer_finished(&self, peer: usize) {
        self.update(|state| _ = state.finished.insert(peer));
    }

    /// Waits for this process's threads, and then for all other processes to end as well.
    pub(super) fn finish(&self) -> Result<()> {
        drop(self.wait_until(|state| state.threads == 0)?);
        self.flush_events();
        self.send(&Frame::Finished);
        self.wait_until(|state| state.finished.len() == self.outboxes.len()).map(drop)
    }

    /// After a failure, gives the threads some time to end. One in user code may not.
    pub(super) fn wait_for_threads(&self, longest: Duration) {
        drop(self.changed.wait_timeout_while(self.state(), longest, |state| state.threads > 0));
    }

    fn send(&self, frame: &Frame) {
        for outbox in &self.outboxes {
            // A link that has ended has said why.
            let _ = outbox.send(frame.clone());
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changed.notify_all();
    }

    fn wait_until(&self, done: impl Fn(&State) -> bool) -> Result<MutexGuard<'_, State>> {
        let waiting = |state: &mut State| state.failure.is_none() && !done(state);
        let state = self.changed.wait_while(self.state(), waiting).unwrap();
        state.failure.clone().map_or(Ok(state), Err)
    }
}
