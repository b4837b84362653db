//! What a model is, and what it is given.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::hardware::widened;
use super::{Loss, Predictions};
use crate::device::{attach_backward, upload};
use crate::metrics::doubles;
use crate::{Error, Result, Samples};

/// Turns a micro-batch into a loss. A closure of the same shape as [`loss`](Self::loss) is one.
///
/// Each compute thread builds its own model, and those of a process share their weights. So keep
/// all state in parameters and buffers, and leave parameters to the optimizer.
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
pub trait Model: Send + 'static {
    /// Runs the model. The micro-batch has at least one row.
    fn loss(&self, batch: &MicroBatch) -> Result<Loss>;

    /// What `--predict` writes. The data may lack the columns that only the loss reads.
    fn predict(&self, _batch: &MicroBatch) -> Result<Predictions> {
        Err(Error::user("it makes no predictions; implement Model::predict"))
    }
}

impl<F: Fn(&MicroBatch) -> Result<Loss> + Send + 'static> Model for F {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        self(batch)
    }
}

/// For a build function that chooses among models.
impl Model for Box<dyn Model> {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        (**self).loss(batch)
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        (**self).predict(batch)
    }
}

/// The samples that go through the model at once. It dereferences to its [`Samples`].
pub struct MicroBatch {
    samples: Samples,
    step: u64,
    batch_rows: u64,
    peers: Arc<dyn Peers>,
    sums: Cell<u32>,
    uses: RefCell<BTreeMap<String, u32>>,
    /// By the index of the metric.
    pub(super) measurements: RefCell<Vec<(usize, Vec<f64>)>>,
}

/// The other micro-batches of a step. Each call blocks until all of them have made it.
pub(crate) trait Peers: Send + Sync {
    fn sum(&self, tag: SumTag, values: Vec<f64>) -> Result<Vec<f64>>;

    /// Whether the step has no other micro-batch.
    fn is_alone(&self) -> bool;

    /// Sums by name. A micro-batch that has no such counts need not call it.
    fn count(&self, counts: Counts) -> Result<Counts>;
}

pub(crate) type Counts = BTreeMap<String, f64>;

/// Tells one global sum of a step from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SumTag {
    pub(crate) ordinal: u32,
    pub(crate) backward: bool,
}

/// One global sum of the forward pass, which the backward pass may repeat for its gradient.
pub(super) struct Round {
    peers: Arc<dyn Peers>,
    ordinal: u32,
}

impl Round {
    pub(super) fn forward(&self, values: Vec<f64>) -> Result<Vec<f64>> {
        self.peers.sum(SumTag { ordinal: self.ordinal, backward: false }, values)
    }

    pub(super) fn backward(&self, values: Vec<f64>) -> Result<Vec<f64>> {
        self.peers.sum(SumTag { ordinal: self.ordinal, backward: true }, values)
    }
}

impl MicroBatch {
    pub(crate) fn new(samples: Samples, step: u64, batch_rows: u64, peers: Arc<dyn Peers>) -> Self {
        Self {
            samples,
            step,
            batch_rows,
            peers,
            sums: Cell::new(0),
            uses: RefCell::default(),
            measurements: RefCell::default(),
        }
    }

    /// The step, counted from 0 over the whole run. In an evaluation it counts that pass's batches.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The rows of the whole batch, over all workers.
    pub fn batch_rows(&self) -> u64 {
        self.batch_rows
    }

    /// Sums `part` over all micro-batches of the step, element by element. Gradients flow through.
    ///
    /// Every micro-batch must make the same calls in the same order, with the same shapes; a
    /// mismatch is an error. Each call costs a round trip between the workers, and one more in
    /// the backward pass if `part` needs a gradient.
    pub fn global_sum(&self, part: &Tensor) -> Result<Tensor> {
        let part = &widened(part)?;
        let (round, shape, kind, device) = (self.round(), part.size(), part.f_kind()?, part.device());
        let shaped = move |values: Vec<f64>| -> Result<Tensor> {
            Ok(upload(Tensor::f_from_slice(&values)?.f_view(&shape[..])?.f_to_kind(kind)?, device)?
                .f_detach()?)
        };
        let total = shaped(round.forward(doubles(part)?)?)?;
        attach_backward(total, &[part], move |gradient| {
            Ok(vec![Some(shaped(round.backward(doubles(gradient)?)?)?)])
        })
    }

    pub(super) fn round(&self) -> Round {
        Round { peers: self.peers.clone(), ordinal: self.sums.replace(self.sums.get() + 1) }
    }

    pub(super) fn is_alone(&self) -> bool {
        self.peers.is_alone()
    }

    pub(super) fn count(&self, counts: Counts) -> Result<Counts> {
        self.peers.count(counts)
    }

    /// How often `layer` has run on this micro-batch before.
    pub(super) fn earlier_uses(&self, layer: &str) -> u32 {
        let mut uses = self.uses.borrow_mut();
        let count = uses.entry(layer.to_owned()).or_default();
        std::mem::replace(count, *count + 1)
    }
}

impl Deref for MicroBatch {
    type Target = Samples;

    fn deref(&self) -> &Samples {
        &self.samples
    }
}
