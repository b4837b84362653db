//! The trait that a model implements.

use super::loss::Loss;
use super::micro_batch::MicroBatch;
use super::predictions::Predictions;
use crate::{Error, Result};

/// Turns a micro-batch into a loss. A closure from `&MicroBatch` to `Result<Loss>` is a model too.
///
/// Each compute thread builds its own model, and those of a process share their weights. So keep
/// all state in parameters and buffers, and leave parameters to the optimizer. Writing a parameter in
/// place ends the run with an error. A write through `Tensor::data` cannot be detected, and races with
/// the other workers.
///
/// ```
/// use epochflow::prelude::*;
///
/// struct Linear(Dense);
///
/// impl Linear {
///     fn new(vars: &Vars) -> Result<Self> {
///         Dense::new(vars / "layer", 784, 10).map(Self)
///     }
///
///     fn logits(&self, batch: &MicroBatch) -> Result<Tensor> {
///         self.0.forward(&(batch.floats("image", 784)? / 255.0))
///     }
/// }
///
/// impl Model for Linear {
///     fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
///         Loss::cross_entropy(&self.logits(batch)?, &batch.classes("label", 10)?)
///     }
///
///     fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
///         Predictions::new().tensor("class", &self.logits(batch)?.argmax(1, false))
///     }
/// }
///
/// let data = Pipeline::read("pipelines/data/*.parquet").batch(100);
/// let report = data.train(Linear::new, Sgd::new(0.1)).run(Cluster::workers(2))?;
/// assert_eq!(report.weights.tensors()?["layer.weight"].size(), [10, 784]);
/// # Ok::<(), Error>(())
/// ```
#[doc(alias = "Module")]
pub trait Model: Send + 'static {
    /// Runs the model. The micro-batch has at least one row.
    #[doc(alias("forward", "training_step"))]
    fn loss(&self, batch: &MicroBatch) -> Result<Loss>;

    /// Returns the columns that `--predict` writes. The data may lack the columns that only the loss reads.
    fn predict(&self, _batch: &MicroBatch) -> Result<Predictions> {
        Err(Error::user(
            "it makes no predictions; implement Model::predict, as in the example of the trait Model",
        ))
    }
}

impl<F: Fn(&MicroBatch) -> Result<Loss> + Send + 'static> Model for F {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        self(batch)
    }
}

/// This lets a build function choose among several types of model.
impl Model for Box<dyn Model> {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        (**self).loss(batch)
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        (**self).predict(batch)
    }
}
