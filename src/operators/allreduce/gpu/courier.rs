//! The thread that talks to the collective, so that a backward pass never blocks on a peer.

use std::sync::{Arc, Mutex, OnceLock};

use tch::Tensor;

use super::collective::{Collective, connect};
use crate::Result;
use crate::cluster::{Activity, Group, Process};
use crate::device::use_device;
use crate::operators::Flow;
use crate::operators::offload::Helper;
use crate::timeline::span;

pub(super) struct Courier {
    process: Arc<Process>,
    thread: Helper,
    shared: Arc<Shared>,
    waiting: Arc<Activity>,
}

#[derive(Default)]
struct Shared {
    collective: OnceLock<Box<dyn Collective>>,
    in_flight: Mutex<Vec<Tensor>>,
}

impl Courier {
    pub(super) fn new(flow: &Flow, gpu: usize) -> Result<Self> {
        let group = Group::new(&flow.process, flow.scope.index(), &flow.topic("collective"))?;
        let courier = Self {
            process: flow.process.clone(),
            thread: Helper::spawn(&flow.process, "collective"),
            shared: Arc::default(),
            waiting: flow.process.activities.add(flow.scope.index(), "the sum over the GPUs"),
        };
        let (process, shared) = (courier.process.clone(), courier.shared.clone());
        courier.thread.run(move || {
            use_device(tch::Device::Cuda(gpu))?;
            let _ = shared.collective.set(connect(&process, group, gpu)?);
            Ok(())
        });
        Ok(courier)
    }

    /// Has each tensor summed in place, after those given before.
    pub(super) fn all_reduce(&self, tensors: Vec<Tensor>) {
        let shared = self.shared.clone();
        self.thread.run(move || {
            let _span = span("allreduce");
            shared.collective().all_reduce(&tensors)?;
            shared.in_flight.lock().unwrap().extend(tensors);
            Ok(())
        });
    }

    pub(super) fn finish(&self) -> Result<()> {
        let (shared, (done, finished)) = (self.shared.clone(), crossbeam_channel::bounded(1));
        self.thread.run(move || {
            let outcome = shared.collective().finish();
            shared.in_flight.lock().unwrap().clear();
            // The worker is gone only if the run has failed.
            let _ = done.send(outcome);
            Ok(())
        });
        self.waiting.during(|| self.process.wait_for(&finished))?
    }
}

impl Shared {
    fn collective(&self) -> &dyn Collective {
        &**self.collective.get().expect("the thread's first job connects")
    }
}
