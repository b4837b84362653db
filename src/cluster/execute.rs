//! Runs Timely workers over our own sockets, under supervision.
//!
//! Left to itself, Timely waits for ever for a missing peer or for a sibling that has panicked.

use std::any::Any;
use std::net::Shutdown;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender};
use timely::communication::allocator::ProcessBuilder;
use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::{AllocatorBuilder, Hooks};
use timely::execute::execute_from;
use timely::worker::Worker;

use super::bootstrap::{Connections, join};
use super::launched::Notice;
use super::mesh::Mesh;
use super::process::REGISTRY_KEY;
use super::tracing::Tracing;
use super::traffic::Counted;
use super::{Cluster, Process, Topology, control};
use crate::panics;
use crate::{Error, Result};

/// How long a failed run waits for its threads, and for its last words to reach the peers.
const GRACE: Duration = Duration::from_secs(3);

/// Otherwise a stall is half of `--timeout`.
const SHORTEST_STALL: Duration = Duration::from_secs(5);

impl Cluster {
    /// Runs `work` on each of this process's workers, as `timely::execute` does, and then steps
    /// their dataflows to the end. Returns the workers' results in order.
    ///
    /// An error or a panic on any worker of any process, or a peer that dies or falls silent,
    /// ends the run everywhere with that error. It succeeds only if every process does.
    pub fn execute<T: Send + 'static>(
        &self,
        work: impl Fn(&mut Worker) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        crate::device::install_allocator();
        let (topology, peers) = self.membership()?;
        panics::install_hook();
        self.launch().iter().for_each(|_| Notice::Pid(std::process::id()).send());
        let tracing = self
            .timeline
            .as_ref()
            .map(|path| Tracing::new(path, topology))
            .transpose()
            .map_err(|error| self.abandon(error))?;
        let (links, addresses) = join(self, topology, peers)?;
        let (process, watchers) = self.watch(topology.among(&addresses), &addresses, &links, tracing)?;
        let watchdog = watch_for_stalls(&process, SHORTEST_STALL.max(self.peer_timeout() / 2))?;

        let results = Arc::new(Mutex::new(Vec::new()));
        process.supervise(|| {
            let (allocators, network) = self.allocators(&process, &links)?;
            let (own, results, mut config) = (process.clone(), results.clone(), self.worker_config());
            config.set(REGISTRY_KEY.to_owned(), process.clone());
            let workers = execute_from(allocators, network, config, move |worker| {
                let result = run_worker(&own, worker, &work);
                results.lock().unwrap().extend(result.map(|result| (worker.index(), result)));
            });
            let workers =
                workers.map_err(|cause| Error::cluster(cause).within("cannot start the workers"))?;
            // Joining also waits until the peers have everything that was sent to them.
            process.spawn("workers", move || {
                workers.join().into_iter().try_for_each(|one| one.map_err(Error::cluster))
            });
            Ok(())
        });

        let outcome = process.finish();
        drop(watchdog);
        let deadline = Instant::now() + GRACE;
        while watchers.iter().any(|thread| !thread.is_finished()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        for socket in links.iter().flatten().flat_map(|link| [&link.data, &link.control, &link.mesh]) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        process.mesh.close();
        process.wait_for_threads(GRACE);
        process.flush_events();
        process.tracing.iter().for_each(Tracing::close);
        outcome?;
        let mut results = std::mem::take(&mut *results.lock().unwrap());
        results.sort_by_key(|(worker, _)| *worker);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }

    /// Passes on an error from before the run to the peers that join within a moment.
    pub(crate) fn abandon(&self, error: Error) -> Error {
        if let Some(topology) = self.topology().ok().filter(|topology| topology.processes > 1) {
            let told = error.clone().within(format!("process {}", topology.process));
            let mut brief = self.clone().timeout(self.peer_timeout().min(GRACE));
            brief.timeline = None;
            let _ = brief.execute(move |_| Err::<(), _>(told.clone()));
        }
        error
    }

    fn watch(
        &self,
        topology: Topology,
        addresses: &[String],
        links: &[Option<Connections>],
        tracing: Option<Tracing>,
    ) -> Result<(Arc<Process>, Vec<JoinHandle<()>>)> {
        let peers: Vec<_> =
            links.iter().enumerate().filter_map(|(peer, link)| Some((peer, link.as_ref()?))).collect();
        let (senders, outboxes): (Vec<_>, Vec<_>) =
            peers.iter().map(|_| crossbeam_channel::unbounded()).unzip();
        let sockets: Vec<_> = peers.iter().map(|(peer, link)| (*peer, &link.mesh)).collect();
        let track =
            |name: &str| Some(tracing.as_ref()?.timeline.track(topology.process * topology.workers, name));
        let mesh = Mesh::start(&sockets, topology.workers_on_host, track)?;
        let process = Arc::new(Process::new(topology, senders, mesh, tracing, self));
        let mut watchers = Vec::new();
        for ((peer, link), outbox) in peers.into_iter().zip(outboxes) {
            watchers.extend(control::watch(
                &process,
                peer,
                &addresses[peer],
                &link.control,
                outbox,
                self.peer_timeout(),
            )?);
        }
        Ok((process, watchers))
    }

    /// One for each worker, and what keeps the network's threads.
    fn allocators(
        &self,
        process: &Process,
        links: &[Option<Connections>],
    ) -> Result<(Vec<AllocatorBuilder>, Box<dyn Any + Send>)> {
        let hooks = Hooks::default();
        let build =
            if self.zerocopy { ProcessBuilder::new_bytes_vector } else { ProcessBuilder::new_typed_vector };
        let local = build(self.workers, hooks.refill.clone(), hooks.spill.clone());
        if links.len() == 1 {
            return Ok((local.into_iter().map(AllocatorBuilder::Process).collect(), Box::new(())));
        }
        let counted = |link: &Connections| {
            link.data.try_clone().map(|socket| Counted(socket, process.mesh.traffic.clone()))
        };
        let sockets =
            links.iter().map(|link| link.as_ref().map(counted).transpose()).collect::<Result<_, _>>()?;
        let (builders, network) = initialize_networking_from_sockets(
            local,
            sockets,
            process.topology.process,
            self.workers,
            hooks,
        )?;
        Ok((builders.into_iter().map(AllocatorBuilder::Tcp).collect(), Box::new(network)))
    }
}

/// Also keeps the timeline moving. The thread ends when the result is dropped.
fn watch_for_stalls(process: &Arc<Process>, long: Duration) -> Result<Sender<()>> {
    let (process, (running, ended)) = (process.clone(), crossbeam_channel::bounded(0));
    thread::Builder::new().name("watchdog".to_owned()).spawn(move || {
        while ended.recv_timeout(Duration::from_millis(250)) == Err(RecvTimeoutError::Timeout) {
            process.activities.overdue(long).into_iter().for_each(|warning| process.warn(warning));
            process.flush_events();
        }
    })?;
    Ok(running)
}

fn run_worker<T>(
    process: &Arc<Process>,
    worker: &mut Worker,
    work: impl FnOnce(&mut Worker) -> Result<T>,
) -> Option<T> {
    let thread = thread::current();
    let _watch = process.on_failure(move || thread.unpark());
    process.tracing.iter().for_each(|tracing| tracing.follow(worker));
    let mut result = None;
    // The worker outlives a panic, so the error is on its way before Timely closes the links.
    process.supervise(|| {
        result = Some(work(worker)?);
        while worker.has_dataflows() {
            process.check()?;
            process.step(worker);
        }
        Ok(())
    });
    // Timely would go on stepping what a failure has left.
    for dataflow in worker.installed_dataflows() {
        worker.drop_dataflow(dataflow);
    }
    result
}
