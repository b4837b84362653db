//! A model's handle to a metric.

use std::sync::Arc;

use tch::Tensor;

use super::MicroBatch;
use crate::Result;
use crate::metrics::Metric;

/// A metric that a model has declared with [`Vars::metric`](super::Vars::metric).
#[derive(Clone, Debug)]
pub struct Meter {
    pub(crate) name: String,
    pub(crate) metric: Arc<dyn Metric>,
    /// Among the model's metrics.
    pub(super) index: usize,
}

impl Meter {
    /// Measures some predictions during an evaluation. During training it does nothing.
    pub fn update(&self, batch: &MicroBatch, prediction: &Tensor, target: &Tensor) -> Result<()> {
        self.record(batch, || self.metric.measure(prediction, target))
    }

    /// The same for a metric over groups: the rows with equal whole numbers or words in `column`.
    pub fn update_by(
        &self,
        batch: &MicroBatch,
        prediction: &Tensor,
        target: &Tensor,
        column: &str,
    ) -> Result<()> {
        self.record(batch, || self.metric.measure_by(prediction, target, &batch.groups(column)?))
    }

    fn record(&self, batch: &MicroBatch, measure: impl FnOnce() -> Result<Vec<f64>>) -> Result<()> {
        if !batch.is_training() {
            let state = measure().map_err(|error| error.within(format!("the metric {:?}", self.name)))?;
            batch.measurements.borrow_mut().push((self.index, state));
        }
        Ok(())
    }
}
