//! Copies the next step's tensors to the GPU while the current step runs.

use std::cell::OnceCell;
use std::sync::Arc;

use tch::Device;

use super::input::LocalMicroBatch;
use crate::Result;
use crate::cluster::Executor;
use crate::data::DeviceBatch;
use crate::device::{SideStream, use_device};
use crate::step::context::StepContext;
use crate::timeline::span;

thread_local! {
    /// A worker has one stream for all its dataflows, since libtorch caches freed memory for each stream apart.
    static STREAM: OnceCell<Result<Arc<SideStream>>> = const { OnceCell::new() };
}

pub(crate) struct Prefetcher {
    device: Device,
    executor: Executor,
    stream: Arc<SideStream>,
    /// A micro-batch of a step that has ended, which shows what the model asks for.
    finished: Option<Arc<DeviceBatch>>,
    /// A micro-batch of the step that runs.
    running: Option<Arc<DeviceBatch>>,
    /// The next step's micro-batches, once their copies have begun.
    next: Option<Vec<Arc<DeviceBatch>>>,
}

impl Prefetcher {
    /// Returns `None` on the CPU.
    pub(crate) fn new(context: &StepContext) -> Result<Option<Self>> {
        let device @ Device::Cuda(gpu) = context.placement.device else { return Ok(None) };
        let stream =
            STREAM.with(|stream| stream.get_or_init(|| SideStream::new(gpu).map(Arc::new)).clone())?;
        let executor = context.worker.executor("prefetch");
        executor.submit(move || use_device(device));
        Ok(Some(Self { device, executor, stream, finished: None, running: None, next: None }))
    }

    /// Starts to copy `next`, which must be the micro-batches that [`attach`](Self::attach) gets next.
    pub(crate) fn prefetch(&mut self, next: &[LocalMicroBatch]) {
        let (Some(earlier), None) = (&self.finished, &self.next) else { return };
        let batches = next.iter().map(|micro_batch| {
            let batch = DeviceBatch::new(self.device);
            let target = batch.clone();
            let samples = micro_batch.samples.clone();
            let earlier = earlier.clone();
            let stream = self.stream.clone();
            self.executor.submit(move || {
                let _span = span("copy ahead");
                target.prefetch(&samples, &earlier, &stream)
            });
            batch
        });
        self.next = Some(batches.collect());
    }

    /// Makes the micro-batches of the step that starts give their tensors on the GPU.
    pub(crate) fn attach(&mut self, micro_batches: &mut [LocalMicroBatch]) {
        let mut prefetched = self.next.take().into_iter().flatten();
        self.finished = self.running.take().or(self.finished.take());
        for micro_batch in micro_batches {
            self.running = Some(prefetched.next().unwrap_or_else(|| DeviceBatch::new(self.device)));
            micro_batch.samples = micro_batch.samples.clone().with_device_batch(self.running.clone());
        }
    }
}
