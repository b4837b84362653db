//! Collectives over serializable values, and messages between two processes.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::local::LocalCalls;
use super::nccl::NcclBackend;
use crate::cluster::bootstrap::Topology;
use crate::cluster::mesh::{
    Listener, Mesh, Message, MessageKind, MessageWriter, Payload, Sent, Tag, WORLD_CHANNEL,
};
use crate::order::Key;
use crate::timeline::span;
use crate::{Error, Result};

const PIECE_FLOATS: usize = 1 << 20;

/// One worker's handle to a group of all workers.
///
/// Every worker must make the same collective calls in the same order, so a thread that runs beside
/// another needs a [group of its own](Self::new_group). The calls block. A peer that dies, falls silent or
/// finishes ends the wait with an error.
pub(crate) struct ProcessGroup {
    /// This worker's index among all workers.
    pub(crate) rank: usize,
    pub(crate) topology: Topology,
    mesh: Arc<Mesh>,
    local: Arc<LocalCalls>,
    channel: u64,
    calls: AtomicU64,
    waited_nanoseconds: AtomicU64,
    pub(super) nccl: OnceLock<NcclBackend>,
}

impl ProcessGroup {
    /// Makes the default group's handle for each worker of this process.
    pub(in crate::cluster) fn world(topology: Topology, mesh: &Arc<Mesh>) -> Vec<Self> {
        let local = Arc::new(LocalCalls::new(topology.workers));
        local_ranks(topology).map(|rank| Self::new(rank, topology, mesh, &local, WORLD_CHANNEL)).collect()
    }

    /// Makes a group of the same workers whose calls are counted apart from this one's. It does not block.
    pub(crate) fn new_group(&self) -> Self {
        let channel = Key::new(self.channel).with(self.next_call()).bits();
        Self::new(self.rank, self.topology, &self.mesh, &self.local, channel)
    }

    fn new(rank: usize, topology: Topology, mesh: &Arc<Mesh>, local: &Arc<LocalCalls>, channel: u64) -> Self {
        Self {
            rank,
            topology,
            mesh: mesh.clone(),
            local: local.clone(),
            channel,
            calls: AtomicU64::new(0),
            waited_nanoseconds: AtomicU64::new(0),
            nccl: OnceLock::new(),
        }
    }

    pub(crate) fn world_size(&self) -> usize {
        self.topology.processes * self.topology.workers
    }

    /// This worker's index within its process.
    pub(crate) fn local_rank(&self) -> usize {
        self.rank % self.topology.workers
    }

    /// The workers of this process.
    pub(crate) fn local_ranks(&self) -> Range<usize> {
        local_ranks(self.topology)
    }

    pub(crate) fn process_of(&self, rank: usize) -> usize {
        rank / self.topology.workers
    }

    /// Each process starts the list with another peer, so that not all send to the same one at once.
    pub(crate) fn other_processes(&self) -> impl Iterator<Item = usize> + use<> {
        let Topology { process, processes, .. } = self.topology;
        (1..processes).map(move |later| (process + later) % processes)
    }

    /// Runs `make` on the first worker of each process to get here, and gives all its workers the result.
    pub(crate) fn once_per_process<T: Clone + Send + Sync + 'static>(
        &self,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.local.once((self.channel, self.next_call()), make)
    }

    /// Waits for the workers of this process. The last to arrive runs `combine` on their values and on the
    /// number of this call, and all get the result.
    pub(crate) fn local_barrier<T: Send + 'static, R: Send + Sync + 'static>(
        &self,
        value: T,
        combine: impl FnOnce(Vec<T>, u64) -> Result<R>,
    ) -> Result<Arc<R>> {
        let call = self.next_call();
        let Some(values) = self.local.arrive((self.channel, call), self.rank, value) else {
            return self.receive_local(call, self.rank);
        };
        let result = Arc::new(combine(values, call)?);
        self.send_to_siblings(call, &result);
        Ok(result)
    }

    /// Gives all workers the value that `make` returns on worker 0, which waits for none of them.
    /// A process holds one copy of it.
    pub(crate) fn broadcast<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
        &self,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let call = self.next_call();
        if self.topology.process > 0 {
            return self.local.once((self.channel, call), || self.receive_values(0, call, 0).map(Arc::new));
        }
        if self.rank > 0 {
            return self.receive_local(call, self.rank);
        }
        let value = Arc::new(make()?);
        self.send_to_siblings(call, &value);
        if self.topology.processes > 1 {
            let encoded = encode(&*value)?;
            self.other_processes().for_each(|peer| self.send_values(peer, call, 0, encoded.clone()));
        }
        Ok(value)
    }

    /// Broadcasts `len` floats a few at a time, so that no process holds a second copy of them all.
    ///
    /// Worker 0 calls `read` for the bytes of each range, and every worker calls `take` with them.
    pub(crate) fn broadcast_in_pieces(
        &self,
        len: usize,
        read: impl Fn(Range<usize>) -> Result<Bytes>,
        mut take: impl FnMut(Range<usize>, &[u8]) -> Result<()>,
    ) -> Result<()> {
        for start in (0..len).step_by(PIECE_FLOATS) {
            let floats = start..len.min(start + PIECE_FLOATS);
            take(floats.clone(), &self.broadcast(|| read(floats))?)?;
            // Worker 0 must not run ahead, or the pieces would pile up in the others' inboxes.
            self.gather(())?;
        }
        Ok(())
    }

    /// Gives worker 0 every worker's value, in the order of the ranks. The others get an empty list at once.
    pub(crate) fn gather<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
        &self,
        value: T,
    ) -> Result<Vec<T>> {
        let call = self.next_call();
        if self.topology.process > 0 {
            self.send_values(0, call, self.rank, encode(&value)?);
            return Ok(Vec::new());
        }
        if self.rank > 0 {
            self.mesh.inbox.deliver(self.local_key(call, self.rank), Payload::Local(Arc::new(value)));
            return Ok(Vec::new());
        }
        let others = (1..self.world_size()).map(|rank| match self.process_of(rank) {
            0 => Ok(Arc::into_inner(self.receive_local(call, rank)?).expect("the sender keeps no handle")),
            process => self.receive_values(process, call, rank),
        });
        std::iter::once(Ok(value)).chain(others).collect()
    }

    /// Gives all workers every worker's value, in the order of the ranks.
    pub(crate) fn all_gather<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
        &self,
        value: T,
    ) -> Result<Arc<Vec<T>>> {
        self.all_gather_trimmed(value, |_| None)
    }

    /// An all-gather in which the processes other than 0 get what `trim` makes of a value, if it makes anything.
    pub(crate) fn all_gather_trimmed<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
        &self,
        value: T,
        trim: impl Fn(&T) -> Option<T>,
    ) -> Result<Arc<Vec<T>>> {
        self.local_barrier(value, |own, call| self.exchange(call, own, trim))
    }

    /// Sends each worker its part, and returns those for this one, in the order of their senders.
    pub(crate) fn all_to_all<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
        &self,
        parts: Vec<T>,
    ) -> Result<Vec<T>> {
        let call = self.next_call();
        let pair = |from: usize, to: usize| from * self.world_size() + to;
        let is_local = |rank| self.process_of(rank) == self.topology.process;
        for (to, part) in parts.into_iter().enumerate() {
            if is_local(to) {
                self.mesh
                    .inbox
                    .deliver(self.local_key(call, pair(self.rank, to)), Payload::Local(Arc::new(part)));
            } else {
                self.send_values(self.process_of(to), call, pair(self.rank, to), encode(&part)?);
            }
        }
        let receive = |from| {
            if !is_local(from) {
                return self.receive_values(self.process_of(from), call, pair(from, self.rank));
            }
            Ok(Arc::into_inner(self.receive_local(call, pair(from, self.rank))?)
                .expect("the sender keeps no handle"))
        };
        (0..self.world_size()).map(receive).collect()
    }

    /// Fails unless all processes have the same named values.
    pub(crate) fn check_equal(&self, values: impl FnOnce() -> Vec<(String, String)>) -> Result<()> {
        let call = self.next_call();
        self.local.once((self.channel, call), || {
            let all = self.exchange(call, vec![values()], |_| None)?;
            all.iter().enumerate().skip(1).try_for_each(|(peer, theirs)| compare(&all[0], theirs, peer))
        })
    }

    pub(crate) fn tag(&self, kind: MessageKind, sequence: u64, index: usize) -> Tag {
        Tag { channel: self.channel, sequence, kind: kind as u32, index: index as u32 }
    }

    /// Returns at once. `job` runs when the connection to `process` has sent what came before.
    pub(crate) fn send(
        &self,
        process: usize,
        job: impl FnOnce(&mut MessageWriter) -> io::Result<()> + Send + 'static,
    ) {
        self.mesh.send(process, Box::new(job));
    }

    /// Like [`send`](Self::send), but `job` passes those that are queued.
    pub(crate) fn send_first(
        &self,
        process: usize,
        job: impl FnOnce(&mut MessageWriter) -> io::Result<()> + Send + 'static,
    ) {
        self.mesh.send_first(process, Box::new(job));
    }

    pub(crate) fn receive(&self, process: usize, tag: Tag) -> Result<Message> {
        match self.time_wait(|| self.mesh.inbox.take((tag, process)))? {
            Payload::Remote(message) => Ok(message),
            Payload::Local(_) => unreachable!("local results have a kind of their own"),
        }
    }

    /// Returns whether [`receive`](Self::receive) would find its message at once.
    pub(crate) fn has_arrived(&self, process: usize, tag: Tag) -> bool {
        self.mesh.inbox.has((tag, process))
    }

    /// Has `listener` take this group's messages of a kind, for as long as it lives. One worker of a process calls it.
    pub(crate) fn listen(&self, kind: MessageKind, listener: &Arc<impl Listener + 'static>) {
        self.mesh.listen(self.channel, kind, Arc::downgrade(listener) as _);
    }

    /// Waits until a listener has made `is_done` true with a message from `process`.
    pub(crate) fn wait_until(&self, process: usize, is_done: impl Fn() -> bool) -> Result<()> {
        self.mesh.inbox.wait_until(self.channel, process, is_done)
    }

    /// Runs `wait`, and counts its time as communication.
    pub(crate) fn time_wait<R>(&self, wait: impl FnOnce() -> R) -> R {
        let _span = span("communication");
        let started = Instant::now();
        let result = wait();
        self.waited_nanoseconds.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
        result
    }

    /// Returns the time spent on communication since the last call.
    pub(crate) fn take_wait_time(&self) -> Duration {
        Duration::from_nanos(self.waited_nanoseconds.swap(0, Relaxed))
    }

    /// What this process has sent so far, in all groups and through Timely.
    pub(crate) fn sent(&self) -> Sent {
        self.mesh.sent()
    }

    fn next_call(&self) -> u64 {
        self.calls.fetch_add(1, Relaxed)
    }

    /// Some thread is about to wait for these values, so they pass the gradients that are queued.
    pub(super) fn send_values(&self, process: usize, call: u64, index: usize, encoded: Bytes) {
        let tag = self.tag(MessageKind::Values, call, index);
        let job = Box::new(move |writer: &mut MessageWriter| writer.send_encoded(tag, &encoded, &[]));
        self.time_wait(|| self.mesh.send_now(process, job));
    }

    pub(super) fn receive_values<T: DeserializeOwned>(
        &self,
        process: usize,
        call: u64,
        index: usize,
    ) -> Result<T> {
        self.receive(process, self.tag(MessageKind::Values, call, index))?.metadata()
    }

    fn local_key(&self, call: u64, rank: usize) -> (Tag, usize) {
        (self.tag(MessageKind::Local, call, rank), self.topology.process)
    }

    fn send_to_siblings<T: Send + Sync + 'static>(&self, call: u64, value: &Arc<T>) {
        for sibling in self.local_ranks().filter(|&sibling| sibling != self.rank) {
            self.mesh.inbox.deliver(self.local_key(call, sibling), Payload::Local(value.clone()));
        }
    }

    fn receive_local<T: Send + Sync + 'static>(&self, call: u64, rank: usize) -> Result<Arc<T>> {
        match self.time_wait(|| self.mesh.inbox.take(self.local_key(call, rank)))? {
            Payload::Local(value) => Ok(value.downcast().expect("all workers make the same call")),
            Payload::Remote(_) => unreachable!("no process sends to itself"),
        }
    }
}

fn local_ranks(Topology { process, workers, .. }: Topology) -> Range<usize> {
    process * workers..(process + 1) * workers
}

pub(super) fn encode(value: &impl Serialize) -> Result<Bytes> {
    bincode::serialize(value).map(Bytes::from).map_err(Error::cluster)
}

/// Names the first value of process 0 that `peer` does not have, or else one that only `peer` has.
fn compare(first: &[(String, String)], theirs: &[(String, String)], peer: usize) -> Result<()> {
    let maps = [first, theirs].map(|values| values.iter().cloned().collect::<BTreeMap<_, _>>());
    let mut names = first.iter().chain(theirs).map(|(name, _)| name);
    let Some(name) = names.find(|&name| maps[0].get(name) != maps[1].get(name)) else { return Ok(()) };
    let [first, other] = maps.each_ref().map(|values| values.get(name).map_or("absent", String::as_str));
    Err(Error::settings(format!(
        "{name} is {first} on process 0 but {other} on process {peer}; \
         start all with the same program, flags and files"
    )))
}
