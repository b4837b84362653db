//! All workers as a group, for compute threads, which may block. Every worker must make the same
//! calls to [`meet`](Group::meet) and [`all_gather`](Group::all_gather) in the same order.

use std::any::Any;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::mesh::{Letter, Mail, Subject, Tag, Wire};
use super::{Process, Topology};
use crate::device::Flat;
use crate::order::Key;
use crate::timeline::span;
use crate::{Error, Result};

/// What the workers of this process have brought to the next meeting, each with its index.
type Arrivals = Mutex<Vec<(usize, Box<dyn Any + Send>)>>;

/// One worker's handle.
pub(crate) struct Group {
    pub(crate) worker: usize,
    pub(crate) topology: Topology,
    process: Arc<Process>,
    channel: u64,
    meetings: AtomicU64,
    arrivals: Arc<Arrivals>,
    waited_nanoseconds: AtomicU64,
}

impl Group {
    /// `topic` is a name that all workers have for this group and for no other.
    pub(crate) fn new(process: &Arc<Process>, worker: usize, topic: &str) -> Result<Self> {
        Ok(Self {
            worker,
            topology: process.topology,
            process: process.clone(),
            channel: Key::new(0).named(topic).bits(),
            meetings: AtomicU64::new(0),
            arrivals: process.share(topic, || Ok(Arc::default()))?,
            waited_nanoseconds: AtomicU64::new(0),
        })
    }

    pub(crate) fn size(&self) -> usize {
        self.topology.processes * self.topology.workers
    }

    pub(crate) fn process_of(&self, worker: usize) -> usize {
        worker / self.topology.workers
    }

    /// Each process starts with another, so that not all send to the same one at once.
    pub(crate) fn other_processes(&self) -> impl Iterator<Item = usize> + use<> {
        let Topology { process, processes, .. } = self.topology;
        (1..processes).map(move |later| (process + later) % processes)
    }

    /// Waits for the workers of this process. The last to come runs `conclude` on their values, in
    /// their order, and on the meeting's number. All get the result.
    pub(crate) fn meet<T: Send + 'static, R: Send + Sync + 'static>(
        &self,
        value: T,
        conclude: impl FnOnce(Vec<T>, u64) -> Result<R>,
    ) -> Result<Arc<R>> {
        let (turn, inbox) = (self.meetings.fetch_add(1, Relaxed), &self.process.mesh.inbox);
        let key = |worker: usize| (self.tag(Subject::Met, turn, worker), self.topology.process);
        let mut arrivals = self.arrivals.lock().unwrap();
        arrivals.push((self.worker, Box::new(value)));
        if arrivals.len() < self.topology.workers {
            drop(arrivals);
            let Mail::Local(result) = self.waiting(|| inbox.take(key(self.worker)))? else {
                unreachable!("meetings are local")
            };
            return Ok(result.downcast().expect("all are at the same meeting"));
        }
        let mut all = std::mem::take(&mut *arrivals);
        drop(arrivals);
        all.sort_by_key(|(worker, _)| *worker);
        let values =
            all.into_iter().map(|(_, value)| *value.downcast().expect("all are at the same meeting"));
        let (result, first) =
            (Arc::new(conclude(values.collect(), turn)?), self.topology.process * self.topology.workers);
        for sibling in (first..first + self.topology.workers).filter(|&sibling| sibling != self.worker) {
            inbox.deliver(key(sibling), Mail::Local(result.clone()));
        }
        Ok(result)
    }

    /// Every worker's value, in their order. It takes one message from each process to each other.
    pub(crate) fn all_gather<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
        &self,
        value: T,
    ) -> Result<Arc<Vec<T>>> {
        self.all_gather_with(value, |_| None)
    }

    /// The same, where `trim` gives a copy of a value without what only process 0 needs, if it has any.
    pub(crate) fn all_gather_with<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
        &self,
        value: T,
        trim: impl Fn(&T) -> Option<T>,
    ) -> Result<Arc<Vec<T>>> {
        self.meet(value, |mut own, turn| {
            let (tag, here) = (self.tag(Subject::Values, turn, 0), self.topology.process);
            if self.topology.processes == 1 {
                return Ok(own);
            }
            let whole = encode(&own)?;
            let trimmed = encode_trimmed(&own, trim)?;
            for peer in self.other_processes() {
                let note = trimmed.as_ref().filter(|_| peer > 0).unwrap_or(&whole).clone();
                self.send_now(peer, move |wire| wire.send(tag, &note, &[]));
            }
            let mut all = Vec::with_capacity(self.size());
            for peer in 0..self.topology.processes {
                if peer == here {
                    all.append(&mut own);
                } else {
                    let note: Bytes = self.receive(peer, tag)?.note()?;
                    all.extend(bincode::deserialize::<Vec<T>>(&note).map_err(Error::cluster)?);
                }
            }
            Ok(all)
        })
    }

    pub(crate) fn tag(&self, subject: Subject, turn: u64, index: usize) -> Tag {
        Tag { channel: self.channel, turn, subject: subject as u32, index: index as u32 }
    }

    /// Returns at once. `job` runs when the connection to `process` has sent what came before.
    pub(crate) fn send(
        &self,
        process: usize,
        job: impl FnOnce(&mut Wire) -> io::Result<()> + Send + 'static,
    ) {
        self.process.mesh.send(process, Box::new(job));
    }

    /// For a message that this thread is about to wait for the answer to. It passes those that queue.
    pub(crate) fn send_now(
        &self,
        process: usize,
        job: impl FnOnce(&mut Wire) -> io::Result<()> + Send + 'static,
    ) {
        self.waiting(|| self.process.mesh.send_now(process, Box::new(job)));
    }

    pub(crate) fn receive(&self, process: usize, tag: Tag) -> Result<Letter> {
        match self.waiting(|| self.process.mesh.inbox.take((tag, process)))? {
            Mail::Letter(letter) => Ok(letter),
            Mail::Local(_) => unreachable!("only meetings are local"),
        }
    }

    /// Has the floats of each message about [`Subject::Weights`] written to the piece that its index names.
    pub(crate) fn land_weights_in(&self, weights: &Arc<Flat>) {
        self.process.mesh.land_in(self.channel, weights);
    }

    /// Counts the time of `wait` as communication.
    pub(crate) fn waiting<R>(&self, wait: impl FnOnce() -> R) -> R {
        let (_span, started) = (span("communication"), Instant::now());
        let result = wait();
        self.waited_nanoseconds.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
        result
    }

    /// Since the last call.
    pub(crate) fn take_waited(&self) -> Duration {
        Duration::from_nanos(self.waited_nanoseconds.swap(0, Relaxed))
    }
}

fn encode(values: &[impl Serialize]) -> Result<Bytes> {
    bincode::serialize(values).map(Bytes::from).map_err(Error::cluster)
}

/// `None` if there is nothing to trim.
fn encode_trimmed<T: Serialize>(values: &[T], trim: impl Fn(&T) -> Option<T>) -> Result<Option<Bytes>> {
    let copies: Vec<_> = values.iter().map(trim).collect();
    if copies.iter().all(Option::is_none) {
        return Ok(None);
    }
    let each = copies.iter().zip(values).map(|(copy, value)| copy.as_ref().unwrap_or(value));
    encode(&each.collect::<Vec<_>>()).map(Some)
}
