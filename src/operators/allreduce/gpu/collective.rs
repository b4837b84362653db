//! Sums of tensors over all workers: through NCCL if each has a GPU of its own, and otherwise by copies.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender, bounded};
use tch::{Device, Kind, Tensor};

use crate::cluster::{Group, Process, Subject};
use crate::device::{Floats, Nccl, gpu_identity, upload, use_device};
use crate::{Error, Result};

/// How often NCCL is asked for errors, and the run for a failure.
const POLL: Duration = Duration::from_millis(50);

/// All workers make the same calls, with tensors of the same sizes.
pub(super) trait Collective: Send + Sync {
    /// Starts to sum each tensor in place. All workers get the same bits.
    fn all_reduce(&self, tensors: &[Tensor]) -> Result<()>;

    /// After this, kernels see the sums, and the tensors may be dropped.
    fn finish(&self) -> Result<()>;
}

/// Waits for all workers. NCCL refuses two ranks on one GPU.
pub(super) fn connect(process: &Arc<Process>, group: Group, gpu: usize) -> Result<Box<dyn Collective>> {
    let gpus = group.all_gather(gpu_identity(gpu)?)?;
    Ok(if gpus.iter().collect::<BTreeSet<_>>().len() == gpus.len() {
        Box::new(Watched::join(process, group, gpu)?)
    } else {
        Box::new(Copies(group))
    })
}

/// NCCL never gives up by itself, so a thread aborts it when the run fails.
struct Watched {
    group: Group,
    shared: Arc<Shared>,
    /// The thread ends with this.
    _alive: Sender<()>,
}

#[derive(Default)]
struct Shared {
    nccl: OnceLock<Nccl>,
    is_connected: AtomicBool,
    /// Otherwise an error may only mean that a peer has finished.
    is_summing: AtomicBool,
}

impl Watched {
    fn join(process: &Arc<Process>, group: Group, gpu: usize) -> Result<Self> {
        let invitation = group.all_gather((group.worker == 0).then(Nccl::unique_id).transpose()?)?;
        let ((alive, ended), shared) = (bounded(0), Arc::<Shared>::default());
        let (own, seen, started) = (process.clone(), shared.clone(), Instant::now());
        process.spawn("nccl-watch", move || {
            let mut outcome = use_device(Device::Cuda(gpu));
            while outcome.is_ok() && ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                outcome = own.check().and_then(|()| seen.check(started, own.patience));
            }
            if outcome.is_err() || own.check().is_err() || seen.is_summing.load(Relaxed) {
                seen.nccl.get().into_iter().for_each(Nccl::abort);
            }
            outcome
        });
        let invitation = invitation[0].as_deref().expect("worker 0 invites");
        let _ = shared.nccl.set(Nccl::join(invitation, group.worker, group.size(), gpu)?);
        let (watched, trial) = (
            Self { group, shared, _alive: alive },
            [Tensor::f_zeros([1], (Kind::Float, Device::Cuda(gpu)))?],
        );
        // NCCL makes most of its connections in the first sum.
        process.check().and_then(|()| watched.all_reduce(&trial)).and_then(|()| watched.finish())?;
        watched.shared.is_connected.store(true, Relaxed);
        Ok(watched)
    }
}

impl Shared {
    fn nccl(&self) -> &Nccl {
        self.nccl.get().expect("it has joined")
    }

    fn check(&self, started: Instant, patience: Duration) -> Result<()> {
        if !self.is_connected.load(Relaxed) && started.elapsed() > patience {
            return Err(Error::cluster(format!(
                "NCCL did not connect the GPUs within {patience:?}; check NCCL_SOCKET_IFNAME and the firewall, or raise --timeout"
            )));
        }
        self.nccl.get().filter(|_| self.is_summing.load(Relaxed)).map_or(Ok(()), Nccl::poll)
    }
}

impl Collective for Watched {
    fn all_reduce(&self, tensors: &[Tensor]) -> Result<()> {
        self.shared.is_summing.store(true, Relaxed);
        let own: Vec<_> = tensors.iter().map(Tensor::shallow_clone).collect();
        let launched = self.group.meet((self.shared.clone(), own), |ranks, _| {
            Nccl::all_reduce(
                &ranks.iter().map(|(rank, tensors)| (rank.nccl(), &tensors[..])).collect::<Vec<_>>(),
            )
        });
        launched.map(drop)
    }

    fn finish(&self) -> Result<()> {
        self.shared.nccl().finish().inspect(|()| self.shared.is_summing.store(false, Relaxed))
    }
}

/// Sums a process's tensors on its first worker's GPU, and between processes by way of the hosts.
struct Copies(Group);

impl Collective for Copies {
    fn all_reduce(&self, tensors: &[Tensor]) -> Result<()> {
        let flat = tensors.iter().map(|tensor| tensor.f_view([-1])).collect::<Result<Vec<_>, _>>()?;
        let summed = self.0.meet(flat, |mut all, turn| {
            let (mut total, lengths): (_, Vec<_>) =
                (Tensor::f_cat(&all[0], 0)?, all[0].iter().map(|one| one.numel() as i64).collect());
            for own in &all[1..] {
                let _ = total.f_add_(&Tensor::f_cat(own, 0)?.f_to_device(total.device())?)?;
            }
            if self.0.topology.processes > 1 {
                total = upload(
                    Tensor::f_from_slice(&self.over_processes(Floats::new(total.shallow_clone())?, turn)?)?,
                    total.device(),
                )?;
            }
            let sums = total.f_split_with_sizes(lengths, 0)?;
            Ok(all
                .iter_mut()
                .flat_map(|own| own.iter_mut().zip(&sums))
                .try_for_each(|(own, sum)| own.f_copy_(sum))?)
        });
        summed.map(drop)
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

impl Copies {
    /// Each process sums one part, and sends that to the others.
    fn over_processes(&self, own: Floats, turn: u64) -> Result<Vec<f32>> {
        let (group, own, len) = (&self.0, Arc::new(own), self.0.topology.processes);
        let part = |process: usize| own.len() * process / len..own.len() * (process + 1) / len;
        let [scatter, gather] = [0, 1].map(|round| group.tag(Subject::Sum, turn, round));
        for process in group.other_processes() {
            let (own, part) = (own.clone(), part(process));
            group.send(process, move |wire| wire.send(scatter, &(), &[&own[part]]));
        }
        let mut sum = own[part(group.topology.process)].to_vec();
        for process in group.other_processes() {
            sum.iter_mut()
                .zip(group.receive(process, scatter)?.floats())
                .for_each(|(sum, part)| *sum += part);
        }
        let (sum, mut total) = (Arc::new(sum), vec![0.0; own.len()]);
        for (process, sum) in group.other_processes().zip(std::iter::repeat(sum.clone())) {
            group.send(process, move |wire| wire.send(gather, &(), &[&sum]));
        }
        total[part(group.topology.process)].copy_from_slice(&sum);
        for process in group.other_processes() {
            total[part(process)].copy_from_slice(group.receive(process, gather)?.floats());
        }
        Ok(total)
    }
}
