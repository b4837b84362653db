//! The thread that calls the allreduce on GPUs, so that a backward pass never blocks on a peer.

use std::sync::{Arc, Mutex};

use tch::{Device, Tensor};

use super::context::WorkerContext;
use super::group::ProcessGroup;
use super::supervise::{Activity, Executor, Supervisor};
use crate::Result;
use crate::device::use_device;
use crate::timeline::span;

pub(crate) struct CommThread {
    supervisor: Arc<Supervisor>,
    executor: Executor,
    group: Arc<ProcessGroup>,
    /// These tensors must live until their sums are complete.
    in_flight: Arc<Mutex<Vec<Tensor>>>,
    waiting: Arc<Activity>,
}

impl CommThread {
    /// Starts to connect the GPUs. All workers must call it.
    pub(crate) fn start(worker: &WorkerContext, gpu: usize) -> Self {
        let thread = Self {
            supervisor: worker.supervisor.clone(),
            executor: worker.executor("collective"),
            group: Arc::new(worker.group.new_group()),
            in_flight: Arc::default(),
            waiting: worker.activity("the sum over the GPUs"),
        };
        let supervisor = thread.supervisor.clone();
        let group = thread.group.clone();
        thread.executor.submit(move || {
            use_device(Device::Cuda(gpu))?;
            group.connect_gpus(&supervisor, gpu)
        });
        thread
    }

    /// Queues the sum of each tensor in place, and returns at once.
    pub(crate) fn all_reduce(&self, tensors: Vec<Tensor>) {
        let group = self.group.clone();
        let in_flight = self.in_flight.clone();
        self.executor.submit(move || {
            let _span = span("allreduce");
            group.all_reduce(&tensors)?;
            in_flight.lock().unwrap().extend(tensors);
            Ok(())
        });
    }

    /// Waits until kernels see all sums that were queued.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let group = self.group.clone();
        let in_flight = self.in_flight.clone();
        let (done, finished) = crossbeam_channel::bounded(1);
        self.executor.submit(move || {
            let outcome = group.synchronize();
            in_flight.lock().unwrap().clear();
            // The worker is gone only if the run has failed.
            let _ = done.send(outcome);
            Ok(())
        });
        self.waiting.during(|| self.supervisor.wait_for(&finished))?
    }
}
