//! A model's handle to a metric.

use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use crate::Result;
use crate::device::{Autocast, widened};
use crate::metrics::Metric;
use crate::nn::micro_batch::MicroBatch;

/// A metric that a model has declared with [`Vars::metric`](super::Vars::metric).
#[derive(Clone, Debug)]
#[doc(alias("metric", "torchmetrics"))]
pub struct Meter {
    pub(crate) name: String,
    pub(crate) metric: Arc<dyn Metric>,
    /// Its index among the model's metrics.
    pub(super) index: usize,
}

impl Meter {
    /// Measures some predictions during an evaluation. During training it does nothing.
    #[doc(alias = "update_state")]
    pub fn update(&self, prediction: &Tensor, target: &Tensor, batch: &MicroBatch) -> Result<()> {
        self.record(batch, || self.metric.measure(&on_host(prediction)?, &on_host(target)?))
    }

    /// Like [`update`](Self::update), but for a metric over groups. A group is the rows with equal whole
    /// numbers or words in `column`.
    pub fn update_by(
        &self,
        prediction: &Tensor,
        target: &Tensor,
        column: &str,
        batch: &MicroBatch,
    ) -> Result<()> {
        self.record(batch, || {
            self.metric.measure_by(&on_host(prediction)?, &on_host(target)?, &batch.groups(column)?)
        })
    }

    fn record(&self, batch: &MicroBatch, measure: impl FnOnce() -> Result<Vec<f64>>) -> Result<()> {
        if !batch.is_training() {
            let _no_autocast = Autocast::to(Kind::Float, Device::Cpu);
            let state = measure().map_err(|error| error.within(format!("the metric {:?}", self.name)))?;
            batch.measurements.borrow_mut().push((self.index, state));
        }
        Ok(())
    }
}

fn on_host(tensor: &Tensor) -> Result<Tensor> {
    widened(&tensor.f_to_device(Device::Cpu)?)
}
