//! What one worker's code needs of its cluster.

use std::sync::Arc;
use std::time::Duration;

use timely::worker::Worker;

use super::Topology;
use super::group::ProcessGroup;
use super::mesh::Mesh;
use super::supervise::{Activities, Activity, Executor, Supervisor};
use super::warnings::Warnings;
use crate::Result;

/// The key under which Timely's worker configuration holds the contexts of a process's workers.
pub(super) const CONFIG_KEY: &str = "epochflow";

#[derive(Clone)]
pub(crate) struct WorkerContext {
    /// The default group, which only the worker's own thread uses.
    pub(crate) group: Arc<ProcessGroup>,
    pub(crate) supervisor: Arc<Supervisor>,
    /// What the worker's own thread does while Timely runs an operator.
    pub(crate) scheduling: Arc<Activity>,
    pub(crate) warnings: Arc<Warnings>,
    activities: Arc<Activities>,
}

impl WorkerContext {
    /// Makes the context of each worker of this process.
    pub(super) fn for_process(
        topology: Topology,
        mesh: &Arc<Mesh>,
        supervisor: &Arc<Supervisor>,
        activities: &Arc<Activities>,
    ) -> Vec<Self> {
        let warnings = Arc::<Warnings>::default();
        let context = |group: ProcessGroup| Self {
            scheduling: activities.add(group.rank, "an operator on Timely's thread"),
            group: Arc::new(group),
            supervisor: supervisor.clone(),
            warnings: warnings.clone(),
            activities: activities.clone(),
        };
        ProcessGroup::world(topology, mesh).into_iter().map(context).collect()
    }

    /// Makes the contexts of a lone process, for tests that start their own threads.
    #[cfg(test)]
    pub(crate) fn in_one_process(workers: usize) -> Vec<Self> {
        let topology = super::Cluster::workers(workers).topology().unwrap();
        let mesh = Mesh::start(&[], workers, |_| None).unwrap();
        let supervisor = Supervisor::new(Duration::MAX, super::supervise::Outboxes::new(0).0);
        Self::for_process(topology, &mesh, &Arc::new(supervisor), &Arc::default())
    }

    /// # Panics
    /// If [`Cluster::execute`](crate::Cluster::execute) did not start the worker.
    pub(crate) fn of(worker: &Worker) -> Self {
        let all =
            worker.config().get::<Vec<Self>>(CONFIG_KEY).expect("start the workers with Cluster::execute");
        all[worker.index() % all.len()].clone()
    }

    /// Registers work that gets a warning if it takes long. In the warning, `what` follows "has been in".
    pub(crate) fn activity(&self, what: &str) -> Arc<Activity> {
        self.activities.add(self.group.rank, what)
    }

    pub(crate) fn executor(&self, name: &str) -> Executor {
        Executor::acquire(&self.supervisor, name)
    }

    /// Runs Timely's operators once, or sleeps briefly. Returns the run's error if it has failed.
    pub(crate) fn step_or_park(&self, worker: &mut Worker) -> Result<()> {
        self.supervisor.check()?;
        self.scheduling.during(|| worker.step_or_park(Some(Duration::from_secs(1))));
        Ok(())
    }

    /// Steps the worker until the dataflow with this index has ended.
    pub(crate) fn run_to_end(&self, worker: &mut Worker, dataflow: usize) -> Result<()> {
        while worker.installed_dataflows().contains(&dataflow) {
            self.step_or_park(worker)?;
        }
        self.supervisor.check()
    }
}
