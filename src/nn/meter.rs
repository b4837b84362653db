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
        if !batch.is_training() {
            let state = self.metric.measure(prediction, target);
            let state = state.map_err(|error| error.within(format!("the metric {:?}", self.name)))?;
            batch.measurements.borrow_mut().push((self.index, state));
        }
        Ok(())
    }
}
