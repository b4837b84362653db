//! Runs Timely workers over our own sockets, under supervision.
//!
//! Left to itself, Timely waits for ever for a missing peer or for a sibling that has panicked.

use std::any::Any;
use std::net::Shutdown;
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use timely::communication::allocator::ProcessBuilder;
use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::{AllocatorBuilder, Hooks};
use timely::execute::execute_from;
use timely::worker::Worker;

use super::bootstrap::{Connections, join};
use super::context::{CONFIG_KEY, WorkerContext};
use super::launched::Heartbeat;
use super::mesh::Mesh;
use super::supervise::{Activities, ControlLink, Diagnostics, Outboxes, Supervisor, Tracing};
use super::{Cluster, Topology};
use crate::device::ReportCrashes;
use crate::panics;
use crate::{Error, Result};

/// How long a failed run waits for its threads, and for its error to reach the peers.
const GRACE: Duration = Duration::from_secs(3);

/// Work counts as stalled after half of `--timeout`, but never sooner than this.
const SHORTEST_STALL: Duration = Duration::from_secs(5);

/// A process that has joined the others.
struct Joined {
    topology: Topology,
    /// The sockets to each process, and `None` for this one.
    links: Vec<Option<Connections>>,
    mesh: Arc<Mesh>,
    supervisor: Arc<Supervisor>,
    diagnostics: Arc<Diagnostics>,
    control_threads: Vec<JoinHandle<()>>,
}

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
        let results = Arc::new(Mutex::new(Vec::new()));
        let shared = results.clone();
        self.execute_dyn(Box::new(move |worker| {
            let result = work(worker)?;
            shared.lock().unwrap().push((worker.index(), result));
            Ok(())
        }))?;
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
            let _ = brief.execute_dyn(Box::new(move |_| Err(told.clone())));
        }
        error
    }

    /// Has a crash reported, and a launcher told that the process is alive, for as long as the result lives.
    pub(crate) fn watch_process(&self) -> Result<impl Sized + use<>> {
        Ok((
            ReportCrashes::install(),
            self.launch().map(|_| Heartbeat::shared(self.peer_timeout())).transpose()?,
        ))
    }

    /// This part is not generic, so that Timely's start-up is compiled only once.
    fn execute_dyn(&self, work: Box<Work>) -> Result<()> {
        crate::device::extend_libtorch();
        let _watched = self.watch_process()?;
        let joined = self.connect()?;
        let Joined { topology, mesh, supervisor, diagnostics, .. } = &joined;
        let closing = mesh.clone();
        let _hook = supervisor.on_failure(move || closing.inbox.close());
        let activities = Arc::<Activities>::default();
        let stall = SHORTEST_STALL.max(self.peer_timeout() / 2);
        let watchdog = diagnostics.clone().start_watchdog(activities.clone(), stall)?;

        supervisor.supervise(|| {
            let (allocators, network) = self.allocators(&joined)?;
            let mut config = self.worker_config();
            config.set(
                CONFIG_KEY.to_owned(),
                WorkerContext::for_process(*topology, mesh, supervisor, &activities),
            );
            let diagnostics = diagnostics.clone();
            let mesh = mesh.clone();
            let running = AtomicUsize::new(topology.workers);
            let run = move |worker: &mut Worker| {
                if run_worker(worker, &diagnostics, &work).is_ok() && running.fetch_sub(1, AcqRel) == 1 {
                    mesh.send_end();
                }
            };
            let workers = execute_from(allocators, network, config, run)
                .map_err(|cause| Error::cluster(cause).within("cannot start the workers"))?;
            // Joining also waits until the peers have everything that was sent to them.
            supervisor.spawn("workers", move || {
                workers.join().into_iter().try_for_each(|one| one.map_err(Error::cluster))
            });
            Ok(())
        });

        let outcome = supervisor.join_threads().and_then(|()| {
            diagnostics.flush_events();
            supervisor.join_peers()
        });
        drop(watchdog);
        joined.disconnect();
        outcome
    }

    /// Joins the other processes, and starts the threads of the mesh and of the control links.
    fn connect(&self) -> Result<Joined> {
        let (topology, peers) = self.membership()?;
        panics::install_hook();
        let tracing = self.timeline.as_ref().map(|path| Tracing::new(path, topology));
        let tracing = tracing.transpose().map_err(|error| self.abandon(error))?;
        let (links, addresses) = join(self, topology, peers)?;
        let topology = topology.among(&addresses);

        let peers: Vec<_> =
            links.iter().enumerate().filter_map(|(peer, link)| Some((peer, link.as_ref()?))).collect();
        let sockets: Vec<_> = peers.iter().map(|(peer, link)| (*peer, &link.mesh)).collect();
        let track =
            |name: &str| Some(tracing.as_ref()?.timeline.track(topology.process * topology.workers, name));
        let mesh = Mesh::start(&sockets, topology.workers_on_host, track)?;

        let (outboxes, queues) = Outboxes::new(peers.len());
        let supervisor = Arc::new(Supervisor::new(self.peer_timeout(), outboxes.clone()));
        let diagnostics = Arc::new(Diagnostics::new(topology.process, self.quiet, tracing, outboxes));
        let mut control_threads = Vec::new();
        for ((peer, link), queue) in peers.into_iter().zip(queues) {
            let control = ControlLink {
                peer,
                address: addresses[peer].clone(),
                supervisor: supervisor.clone(),
                diagnostics: diagnostics.clone(),
            };
            control_threads.extend(control.start(&link.control, queue)?);
        }
        Ok(Joined { topology, links, mesh, supervisor, diagnostics, control_threads })
    }

    /// Returns an allocator for each worker, and the guard of Timely's network threads.
    fn allocators(&self, joined: &Joined) -> Result<(Vec<AllocatorBuilder>, Box<dyn Any + Send>)> {
        let hooks = Hooks::default();
        let build =
            if self.zerocopy { ProcessBuilder::new_bytes_vector } else { ProcessBuilder::new_typed_vector };
        let local = build(self.workers, hooks.refill.clone(), hooks.spill.clone());
        if joined.links.len() == 1 {
            return Ok((local.into_iter().map(AllocatorBuilder::Process).collect(), Box::new(())));
        }
        let counted = |link: &Connections| joined.mesh.count_writes_to(&link.data);
        let sockets = joined.links.iter().map(|link| link.as_ref().map(counted)).collect();
        let (builders, network) =
            initialize_networking_from_sockets(local, sockets, joined.topology.process, self.workers, hooks)?;
        Ok((builders.into_iter().map(AllocatorBuilder::Tcp).collect(), Box::new(network)))
    }
}

impl Joined {
    fn disconnect(&self) {
        let deadline = Instant::now() + GRACE;
        while self.control_threads.iter().any(|thread| !thread.is_finished()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        for socket in self.links.iter().flatten().flat_map(|link| [&link.data, &link.control, &link.mesh]) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        self.mesh.close();
        self.supervisor.wait_for_threads(GRACE);
        self.diagnostics.flush_events();
        if let Some(tracing) = &self.diagnostics.tracing {
            tracing.close();
        }
    }
}

type Work = dyn Fn(&mut Worker) -> Result<()> + Send + Sync;

fn run_worker(worker: &mut Worker, diagnostics: &Diagnostics, work: &Work) -> Result<()> {
    let context = WorkerContext::of(worker);
    let thread = thread::current();
    let _hook = context.supervisor.on_failure(move || thread.unpark());
    if let Some(tracing) = &diagnostics.tracing {
        tracing.record_operators(worker);
    }
    // The worker outlives a panic, so the error is on its way before Timely closes the links.
    context.supervisor.supervise(|| {
        work(worker)?;
        while worker.has_dataflows() {
            context.step_or_park(worker)?;
        }
        Ok(())
    });
    // Timely would go on stepping what a failure has left.
    for dataflow in worker.installed_dataflows() {
        worker.drop_dataflow(dataflow);
    }
    context.supervisor.check()
}
