//! The user's functions between the backward pass and the next step: on gradients, and on the new weights.

use std::fmt;
use std::sync::Arc;

use tch::{Kind, Tensor};

use crate::order::Key;
use crate::{Result, Rng};

/// One parameter's gradient or weights, as a stage gets them.
#[non_exhaustive]
pub struct ParameterTensor<'a> {
    /// The parameter's full name.
    pub name: &'a str,
    /// The shape of the whole parameter.
    pub shape: &'a [i64],
    /// The values, in `f32` on the model's device. Change them in place, or assign a tensor of the same shape.
    pub values: Tensor,
    /// For a sparse [`Embedding`](crate::nn::Embedding), the ascending ids of the rows that were looked up. `values`
    /// then has only those rows.
    pub rows: Option<Tensor>,
}

/// Where a stage stands in the run, with its generator and its way to the logs.
///
/// Within a stage, libtorch's random operators such as `randn_like` are keyed as [`rng`](Self::rng) is.
#[non_exhaustive]
pub struct StageContext {
    /// The step, counted from 0 over the whole run.
    pub step: u64,
    /// The rows that the gradient comes from: the micro-batch's, or the batch's once it is summed.
    pub rows: u64,
    /// The rows of the whole batch.
    pub batch_rows: u64,
    pub(crate) key: Key,
    pub(crate) scalars: Vec<(String, f64)>,
}

impl StageContext {
    /// Returns a generator that depends only on the seed, the stage's name, the step, and the parameter or the micro-batch.
    pub fn rng(&self) -> Rng {
        self.key.named("rng").rng()
    }

    /// Adds a number to the step's [`scalars`](crate::reports::Step::scalars), which go to `steps.jsonl` and
    /// TensorBoard. A name that is logged several times in a step gets the mean.
    #[doc(alias = "add_scalar")]
    pub fn log(&mut self, name: impl Into<String>, value: f64) {
        self.scalars.push((name.into(), value));
    }
}

/// When a stage runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StageKind {
    MicroBatch,
    Summed,
    AfterUpdate,
}

type Function = dyn Fn(&mut [ParameterTensor], &mut StageContext) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Stage {
    pub(crate) kind: StageKind,
    pub(crate) name: String,
    pub(crate) pattern: String,
    /// It runs in the steps whose numbers are multiples of this.
    pub(crate) interval: u64,
    /// Only a stage on a micro-batch gets several tensors at once.
    pub(crate) function: Arc<Function>,
}

impl Stage {
    pub(super) fn on_each(
        kind: StageKind,
        name: &str,
        pattern: &str,
        function: impl Fn(&mut ParameterTensor, &mut StageContext) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let function = move |tensors: &mut [ParameterTensor], context: &mut StageContext| {
            tensors.iter_mut().try_for_each(|tensor| function(tensor, context))
        };
        Self {
            kind,
            name: name.to_owned(),
            pattern: pattern.to_owned(),
            interval: 1,
            function: Arc::new(function),
        }
    }

    /// Returns the stages that log each parameter's norms, every so many steps.
    pub(super) fn norms(interval: u64) -> [Self; 2] {
        [(StageKind::Summed, "gradient_norm"), (StageKind::AfterUpdate, "weight_norm")].map(|(kind, name)| {
            let log = move |tensor: &mut ParameterTensor, context: &mut StageContext| {
                // A table's gradient is zero in its other rows, but its weights are not.
                if kind == StageKind::Summed || tensor.rows.is_none() {
                    let norm = tensor.values.f_to_kind(Kind::Double)?.f_norm()?.f_double_value(&[])?;
                    context.log(format!("{name}/{}", tensor.name), norm);
                }
                Ok(())
            };
            Self { interval, ..Self::on_each(kind, name, "*", log) }
        })
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the stage {:?} ({:?}) for {:?}", self.name, self.kind, self.pattern)
    }
}
