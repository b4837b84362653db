//! One worker's NCCL communicator. NCCL never gives up by itself, so a thread aborts it when the run fails.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender, bounded};
use tch::{Device, Tensor};

use crate::cluster::supervise::Supervisor;
use crate::device::{Nccl, use_device};
use crate::{Error, Result};

/// How often NCCL is asked for errors, and the run for a failure.
const POLL: Duration = Duration::from_millis(50);

pub(super) struct NcclBackend {
    shared: Arc<Shared>,
    /// The watchdog thread ends when this is dropped.
    _alive: Sender<()>,
}

/// One worker's tensors for an allreduce that has yet to be launched.
pub(super) struct PendingSum {
    shared: Arc<Shared>,
    tensors: Vec<Tensor>,
}

#[derive(Default)]
struct Shared {
    nccl: OnceLock<Nccl>,
    is_connected: AtomicBool,
    /// Outside a sum, an error may only mean that a peer has finished.
    is_summing: AtomicBool,
}

impl NcclBackend {
    pub(super) fn connect(
        supervisor: &Arc<Supervisor>,
        unique_id: &[u8],
        rank: usize,
        world_size: usize,
        gpu: usize,
    ) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let alive = spawn_watchdog(supervisor.clone(), shared.clone(), gpu);
        let _ = shared.nccl.set(Nccl::join(unique_id, rank, world_size, gpu)?);
        Ok(Self { shared, _alive: alive })
    }

    /// Lifts the deadline for connecting.
    pub(super) fn mark_connected(&self) {
        self.shared.is_connected.store(true, Relaxed);
    }

    pub(super) fn prepare(&self, tensors: &[Tensor]) -> PendingSum {
        self.shared.is_summing.store(true, Relaxed);
        PendingSum {
            shared: self.shared.clone(),
            tensors: tensors.iter().map(Tensor::shallow_clone).collect(),
        }
    }

    /// Launches the sums of all workers of this process as one NCCL group.
    pub(super) fn launch(sums: &[PendingSum]) -> Result<()> {
        Nccl::all_reduce(&sums.iter().map(|sum| (sum.shared.nccl(), &sum.tensors[..])).collect::<Vec<_>>())
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        self.shared.nccl().finish()?;
        self.shared.is_summing.store(false, Relaxed);
        Ok(())
    }
}

impl Shared {
    fn nccl(&self) -> &Nccl {
        self.nccl.get().expect("a backend has a communicator")
    }

    fn check(&self, started: Instant, timeout: Duration) -> Result<()> {
        if !self.is_connected.load(Relaxed) && started.elapsed() > timeout {
            return Err(Error::cluster(format!(
                "NCCL did not connect the GPUs within {timeout:?}; check NCCL_SOCKET_IFNAME and the firewall, or raise --timeout"
            )));
        }
        match self.nccl.get() {
            Some(nccl) if self.is_summing.load(Relaxed) => nccl.poll(),
            _ => Ok(()),
        }
    }
}

/// The thread ends when the result is dropped.
fn spawn_watchdog(supervisor: Arc<Supervisor>, shared: Arc<Shared>, gpu: usize) -> Sender<()> {
    let (alive, ended) = bounded(0);
    let started = Instant::now();
    supervisor.clone().spawn("nccl-watch", move || {
        let mut outcome = use_device(Device::Cuda(gpu));
        while outcome.is_ok() && ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
            outcome = supervisor.check().and_then(|()| shared.check(started, supervisor.timeout));
        }
        // The cause must be known before the abort makes other threads fail.
        if let Err(error) = outcome {
            supervisor.report(error);
        }
        if let Some(nccl) = shared.nccl.get()
            && (supervisor.check().is_err() || shared.is_summing.load(Relaxed))
        {
            nccl.abort();
        }
        Ok(())
    });
    alive
}
