//! Metrics that merge exactly: each is a value of the whole evaluation set, never a mean of means.
//!
//! Declare one while building the model, and feed it in the loss:
//!
//! ```
//! use epochflow::metrics::Accuracy;
//! use epochflow::prelude::*;
//!
//! fn classifier(vars: &Vars) -> Result<impl Model + use<>> {
//!     let (layer, accuracy) = (Dense::new(vars / "layer", 784, 10)?, vars.metric("accuracy", Accuracy));
//!     Ok(move |batch: &MicroBatch| {
//!         let (logits, labels) = (layer.forward(&batch.floats("image", 784)?)?, batch.classes("label", 10)?);
//!         accuracy.update(&logits, &labels, batch)?;
//!         Loss::cross_entropy(&logits, &labels)
//!     })
//! }
//! ```

mod accuracy;
mod auc;
mod average_precision;
mod nse;
mod rmse;

use std::fmt::Debug;

pub use accuracy::{Accuracy, BinaryAccuracy, TopK};
pub use auc::Auc;
pub use average_precision::MeanAveragePrecision;
pub use nse::Nse;
pub use rmse::Rmse;
use tch::{Device, Kind, Tensor};

use crate::{Error, Result};

/// Turns predictions and targets into a state, merges states, and turns the total into a value.
///
/// States are merged in the order of the rows.
pub trait Metric: Debug + Send + Sync + 'static {
    /// The state of one micro-batch, such as a sum and a count. Both tensors are on the CPU, and not
    /// narrower than `f32` if they are floats.
    fn measure(&self, prediction: &Tensor, target: &Tensor) -> Result<Vec<f64>>;

    /// The same for a metric over groups of rows, given a number for each row's group.
    fn measure_by(&self, _prediction: &Tensor, _target: &Tensor, _groups: &[u64]) -> Result<Vec<f64>> {
        Err(Error::user("it has no use for groups; feed it with Meter::update"))
    }

    /// Adds a state to the total, which starts empty. The default adds element by element.
    fn merge(&self, total: &mut Vec<f64>, state: &[f64]) {
        total.resize(total.len().max(state.len()), 0.0);
        total.iter_mut().zip(state).for_each(|(total, part)| *total += part);
    }

    /// The value of a total. It is not asked for if nothing was measured.
    fn value(&self, total: &[f64]) -> f64;
}

pub(crate) fn doubles(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(Vec::try_from(tensor.f_detach()?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?.f_reshape([-1])?)?)
}

/// Each prediction with its target.
fn pairs(prediction: &Tensor, target: &Tensor) -> Result<impl Iterator<Item = (f64, f64)> + use<>> {
    if prediction.f_squeeze()?.size() != target.f_squeeze()?.size() {
        return Err(misfit(prediction, target));
    }
    Ok(doubles(prediction)?.into_iter().zip(doubles(target)?))
}

fn binary_pairs(scores: &Tensor, target: &Tensor) -> Result<Vec<(f64, f64)>> {
    let pairs: Vec<_> = pairs(scores, target)?.collect();
    match pairs.iter().find(|(_, target)| *target != 0.0 && *target != 1.0) {
        Some((_, target)) => Err(Error::user(format!("a target is {target}; give targets of 0 and 1"))),
        None => Ok(pairs),
    }
}

fn misfit(prediction: &Tensor, target: &Tensor) -> Error {
    Error::user(format!(
        "a prediction of shape {:?} does not go with a target of {:?}",
        prediction.size(),
        target.size()
    ))
}
