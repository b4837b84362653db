//! Has the next step's tensors copied to the GPU while this one runs.

use std::cell::OnceCell;
use std::sync::Arc;

use tch::Device;

use crate::Result;
use crate::data::DeviceBatch;
use crate::device::{SideStream, use_device};
use crate::operators::Flow;
use crate::operators::census::Run;
use crate::operators::offload::Helper;
use crate::timeline::span;

thread_local! {
    /// This worker's, for all its dataflows: libtorch caches freed memory for each stream apart.
    static STREAM: OnceCell<Result<Arc<SideStream>>> = const { OnceCell::new() };
}

pub(super) struct Feeder {
    device: Device,
    thread: Helper,
    stream: Arc<SideStream>,
    /// That of a micro-batch of the last step that has ended, and of the one that runs.
    recent: [Option<Arc<DeviceBatch>>; 2],
    /// Those of the next step, once they are being made.
    next: Option<Vec<Arc<DeviceBatch>>>,
}

impl Feeder {
    /// `None` on the CPU.
    pub(super) fn new(flow: &Flow, device: Device) -> Result<Option<Self>> {
        let Device::Cuda(gpu) = device else { return Ok(None) };
        let stream =
            STREAM.with(|stream| stream.get_or_init(|| SideStream::new(gpu).map(Arc::new)).clone())?;
        let thread = Helper::spawn(&flow.process, "feeder");
        thread.run(move || use_device(device));
        Ok(Some(Self { device, thread, stream, recent: [None, None], next: None }))
    }

    /// `next` must be the micro-batches that [`hand_over`](Self::hand_over) gets next.
    pub(super) fn anticipate(&mut self, next: &[Run]) {
        let Some(earlier) = self.recent[0].as_ref().filter(|_| self.next.is_none()) else { return };
        let deliveries = next.iter().map(|run| {
            let delivery = DeviceBatch::new(self.device);
            let (own, samples, earlier, stream) =
                (delivery.clone(), run.samples.clone(), earlier.clone(), self.stream.clone());
            self.thread.run(move || {
                let _span = span("copy ahead");
                own.anticipate(&samples, &earlier, &stream)
            });
            delivery
        });
        self.next = Some(deliveries.collect());
    }

    /// Has the micro-batches of the step that starts give their tensors on the GPU.
    pub(super) fn hand_over(&mut self, runs: &mut [Run]) {
        let mut made = self.next.take().into_iter().flatten();
        self.recent[0] = self.recent[1].take().or(self.recent[0].take());
        for run in runs {
            self.recent[1] = Some(made.next().unwrap_or_else(|| DeviceBatch::new(self.device)));
            run.samples = run.samples.clone().delivered(self.recent[1].clone());
        }
    }
}
