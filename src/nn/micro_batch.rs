//! The samples that a model is given, and its sums over the step's other micro-batches.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::batch_norm_mode::BatchNormMode;
use super::hardware::widened;
use crate::device::{attach_backward, upload};
use crate::metrics::doubles;
use crate::{Result, Samples};

/// The samples that go through the model at once. It dereferences to its [`Samples`].
pub struct MicroBatch {
    samples: Samples,
    pub(super) position: Position,
    peers: Arc<dyn Peers>,
    /// The number of global sums that have been started.
    sums: Cell<u32>,
    batch_norms: Cell<u32>,
    /// How often each layer has run, by the layer's name.
    uses: RefCell<BTreeMap<String, u32>>,
    /// The states that metrics have measured, each with the index of its metric.
    pub(super) measurements: RefCell<Vec<(usize, Vec<f64>)>>,
    /// The modes that the recipe has chosen, by the address of a layer's buffer. `None` stands for having no buffers.
    pub(super) batch_norm_modes: RefCell<BTreeMap<Option<usize>, BatchNormMode>>,
    /// The mode of libtorch's other BatchNorm layers, while a layer runs that has a default for them.
    pub(super) libtorch_batch_norm_mode: Cell<Option<BatchNormMode>>,
    pub(crate) warnings: RefCell<BTreeSet<String>>,
}

/// Where a micro-batch stands in the run.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub(crate) step: u64,
    /// Its index among the step's micro-batches.
    pub(crate) index: usize,
    pub(crate) batch_rows: u64,
    /// Whether the number of micro-batches is set, so that they do not depend on the workers.
    pub(crate) is_count_fixed: bool,
}

/// The other micro-batches of a step. Each call blocks until all of them have made it.
pub(crate) trait Peers: Send + Sync {
    /// Sums `values` over the micro-batches, element by element.
    fn sum(&self, tag: SumTag, values: Vec<f64>) -> Result<Vec<f64>>;

    /// Returns whether the step has no other micro-batch.
    fn is_alone(&self) -> bool;

    /// Sums the counts that have equal names. A micro-batch that has no such counts need not call it.
    fn count(&self, counts: Counts) -> Result<Counts>;
}

/// The peers of a micro-batch that is a whole batch.
struct NoPeers;

impl Peers for NoPeers {
    fn sum(&self, _: SumTag, values: Vec<f64>) -> Result<Vec<f64>> {
        Ok(values)
    }

    fn is_alone(&self) -> bool {
        true
    }

    fn count(&self, counts: Counts) -> Result<Counts> {
        Ok(counts)
    }
}

/// The number of terms of each loss head, by the head's name.
pub(crate) type Counts = BTreeMap<String, f64>;

/// Identifies one global sum within a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SumTag {
    pub(crate) ordinal: u32,
    pub(crate) backward: bool,
}

/// One global sum of the forward pass, which the backward pass may repeat for its gradient.
pub(super) struct GlobalSum {
    peers: Arc<dyn Peers>,
    ordinal: u32,
}

impl GlobalSum {
    pub(super) fn forward(&self, values: Vec<f64>) -> Result<Vec<f64>> {
        self.peers.sum(SumTag { ordinal: self.ordinal, backward: false }, values)
    }

    pub(super) fn backward(&self, values: Vec<f64>) -> Result<Vec<f64>> {
        self.peers.sum(SumTag { ordinal: self.ordinal, backward: true }, values)
    }
}

impl MicroBatch {
    pub(crate) fn new(samples: Samples, position: Position, peers: Arc<dyn Peers>) -> Self {
        Self {
            samples,
            position,
            peers,
            sums: Cell::new(0),
            batch_norms: Cell::new(0),
            uses: RefCell::default(),
            measurements: RefCell::default(),
            batch_norm_modes: RefCell::default(),
            libtorch_batch_norm_mode: Cell::default(),
            warnings: RefCell::default(),
        }
    }

    pub(crate) fn alone(samples: Samples, position: Position) -> Self {
        Self::new(samples, position, Arc::new(NoPeers))
    }

    /// Returns a copy on which the layers will draw what they now would on this one.
    pub(super) fn for_replay(&self) -> Self {
        Self { uses: self.uses.clone(), ..Self::alone(self.samples.clone(), self.position) }
    }

    /// Counts the calls so far that must not be made twice: global sums, and BatchNorm in training.
    pub(super) fn side_effects(&self) -> u32 {
        self.sums.get() + self.batch_norms.get()
    }

    /// Returns the step, counted from 0 over the whole run. In an evaluation it counts that pass's batches.
    pub fn step(&self) -> u64 {
        self.position.step
    }

    /// Returns the number of rows in the whole batch, over all workers.
    pub fn batch_rows(&self) -> u64 {
        self.position.batch_rows
    }

    /// Sums `part` over all micro-batches of the step, element by element. Gradients flow through.
    ///
    /// Every micro-batch must make the same calls in the same order, with the same shapes; a
    /// mismatch is an error. Each call costs a round trip between the workers, and one more in
    /// the backward pass if `part` needs a gradient.
    #[doc(alias("all_reduce", "allreduce"))]
    pub fn global_sum(&self, part: &Tensor) -> Result<Tensor> {
        let part = &widened(part)?;
        let sum = self.next_global_sum();
        let shape = part.size();
        let kind = part.f_kind()?;
        let device = part.device();
        let shaped = move |values: Vec<f64>| -> Result<Tensor> {
            Ok(upload(Tensor::f_from_slice(&values)?.f_view(&shape[..])?.f_to_kind(kind)?, device)?
                .f_detach()?)
        };
        let total = shaped(sum.forward(doubles(part)?)?)?;
        attach_backward(total, &[part], move |gradient| {
            Ok(vec![Some(shaped(sum.backward(doubles(gradient)?)?)?)])
        })
    }

    /// Numbers the next global sum. Nothing is sent until it is used.
    pub(super) fn next_global_sum(&self) -> GlobalSum {
        GlobalSum { peers: self.peers.clone(), ordinal: self.sums.replace(self.sums.get() + 1) }
    }

    pub(super) fn is_alone(&self) -> bool {
        self.peers.is_alone()
    }

    pub(super) fn has_global_sums(&self) -> bool {
        self.sums.get() > 0
    }

    /// Counts a call of the BatchNorm layer with this running mean, and returns the mode that the recipe has chosen for it.
    pub(super) fn batch_norm_mode(&self, running_mean: Option<&Tensor>) -> Option<BatchNormMode> {
        self.batch_norms.set(self.batch_norms.get() + 1);
        let modes = self.batch_norm_modes.borrow();
        modes.get(&running_mean.map(|mean| mean.data_ptr().addr())).or(modes.get(&None)).copied()
    }

    /// Has the run show a warning, once.
    pub(super) fn warn(&self, warning: &str) {
        if !self.warnings.borrow().contains(warning) {
            self.warnings.borrow_mut().insert(warning.to_owned());
        }
    }

    /// Warns that the model depends on the workers, if it would. `cause` follows "since".
    pub(super) fn warn_unless_count_is_fixed(&self, cause: &str) {
        if !self.position.is_count_fixed && !self.is_alone() {
            self.warn(&format!(
                "the model depends on the number of workers, since {cause}; give --micro-batches N, with N at least \
                 the most workers that you will use, for the same model on any number"
            ));
        }
    }

    pub(super) fn warn_of_local_batch_norm(&self) {
        self.warn_unless_count_is_fixed("BatchNorm normalises each micro-batch by itself");
    }

    pub(super) fn count(&self, counts: Counts) -> Result<Counts> {
        self.peers.count(counts)
    }

    /// Counts a use of `layer`, and returns how often it has run on this micro-batch before.
    pub(super) fn count_use(&self, layer: &str) -> u32 {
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
