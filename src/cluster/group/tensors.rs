//! The allreduce of tensors: through NCCL if each worker has a GPU of its own, and otherwise by copies.

use std::collections::BTreeSet;
use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::nccl::NcclBackend;
use super::process_group::ProcessGroup;
use crate::Result;
use crate::cluster::mesh::MessageKind;
use crate::cluster::supervise::Supervisor;
use crate::device::{Floats, Nccl, gpu_identity, upload};

impl ProcessGroup {
    /// Makes NCCL this group's backend for tensors, unless two workers share a GPU, which NCCL refuses.
    pub(crate) fn connect_gpus(&self, supervisor: &Arc<Supervisor>, gpu: usize) -> Result<()> {
        let gpus = self.all_gather(gpu_identity(gpu)?)?;
        if gpus.iter().collect::<BTreeSet<_>>().len() < gpus.len() {
            return Ok(());
        }
        let unique_id = self.broadcast(Nccl::unique_id)?;
        let backend = NcclBackend::connect(supervisor, &unique_id, self.rank, self.world_size(), gpu)?;
        let backend = self.nccl.get_or_init(|| backend);
        supervisor.check()?;
        // NCCL makes most of its connections in the first sum.
        let trial = [Tensor::f_zeros([1], (Kind::Float, Device::Cuda(gpu)))?];
        self.all_reduce(&trial)?;
        self.synchronize()?;
        backend.mark_connected();
        Ok(())
    }

    /// Starts to sum each `f32` tensor in place. All workers give the same sizes, and get the same bits.
    pub(crate) fn all_reduce(&self, tensors: &[Tensor]) -> Result<()> {
        let Some(backend) = self.nccl.get() else { return self.all_reduce_by_copies(tensors) };
        // One thread launches for all workers of the process, so that none blocks on a sibling inside NCCL.
        self.local_barrier(backend.prepare(tensors), |sums, _| NcclBackend::launch(&sums)).map(drop)
    }

    /// After this, kernels see the sums of all earlier allreduces, and their tensors may be dropped.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.nccl.get().map_or(Ok(()), NcclBackend::synchronize)
    }

    /// Sums a process's tensors on its first worker's device, and between processes by way of the hosts.
    fn all_reduce_by_copies(&self, tensors: &[Tensor]) -> Result<()> {
        let flat = tensors.iter().map(|tensor| tensor.f_view([-1])).collect::<Result<Vec<_>, _>>()?;
        let summed = self.local_barrier(flat, |mut workers, call| {
            let mut total = Tensor::f_cat(&workers[0], 0)?;
            for tensors in &workers[1..] {
                let _ = total.f_add_(&Tensor::f_cat(tensors, 0)?.f_to_device(total.device())?)?;
            }
            if self.topology.processes > 1 {
                let sum = self.sum_over_processes(Floats::new(total.shallow_clone())?, call)?;
                total = upload(Tensor::f_from_slice(&sum)?, total.device())?;
            }
            let lengths: Vec<_> = workers[0].iter().map(|tensor| tensor.numel() as i64).collect();
            let sums = total.f_split_with_sizes(lengths, 0)?;
            for (tensor, sum) in workers.iter_mut().flat_map(|tensors| tensors.iter_mut().zip(&sums)) {
                tensor.f_copy_(sum)?;
            }
            Ok(())
        });
        summed.map(drop)
    }

    /// A reduce-scatter and an all-gather: each process sums one part, and sends that to the others.
    fn sum_over_processes(&self, own: Floats, call: u64) -> Result<Vec<f32>> {
        let own = Arc::new(own);
        let processes = self.topology.processes;
        let part = |process: usize| own.len() * process / processes..own.len() * (process + 1) / processes;
        let [scatter, gather] = [0, 1].map(|half| self.tag(MessageKind::Sum, call, half));
        for process in self.other_processes() {
            let own = own.clone();
            let part = part(process);
            self.send(process, move |writer| writer.send(scatter, &(), &[&own[part]]));
        }
        let mut sum = own[part(self.topology.process)].to_vec();
        for process in self.other_processes() {
            let message = self.receive(process, scatter)?;
            sum.iter_mut().zip(message.floats()).for_each(|(sum, addend)| *sum += addend);
        }
        let sum = Arc::new(sum);
        for process in self.other_processes() {
            let sum = sum.clone();
            self.send(process, move |writer| writer.send(gather, &(), &[&sum]));
        }
        let mut total = vec![0.0; own.len()];
        total[part(self.topology.process)].copy_from_slice(&sum);
        for process in self.other_processes() {
            total[part(process)].copy_from_slice(self.receive(process, gather)?.floats());
        }
        Ok(total)
    }
}
