//! Reads predictions and targets out of their tensors.

use tch::{Device, Kind, Tensor};

use crate::{Error, Result};

/// Copies a tensor's elements to the host as `f64`.
pub(crate) fn doubles(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(Vec::try_from(tensor.f_detach()?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?.f_reshape([-1])?)?)
}

/// Pairs each prediction with its target.
pub(super) fn pairs(
    prediction: &Tensor,
    target: &Tensor,
) -> Result<impl Iterator<Item = (f64, f64)> + use<>> {
    if prediction.f_squeeze()?.size() != target.f_squeeze()?.size() {
        return Err(shape_mismatch(prediction, target));
    }
    Ok(doubles(prediction)?.into_iter().zip(doubles(target)?))
}

/// Like [`pairs`], but refuses targets other than 0 and 1.
pub(super) fn binary_pairs(scores: &Tensor, target: &Tensor) -> Result<Vec<(f64, f64)>> {
    let pairs: Vec<_> = pairs(scores, target)?.collect();
    match pairs.iter().find(|(_, target)| *target != 0.0 && *target != 1.0) {
        Some((_, target)) => Err(Error::user(format!("a target is {target}; give targets of 0 and 1"))),
        None => Ok(pairs),
    }
}

pub(super) fn shape_mismatch(prediction: &Tensor, target: &Tensor) -> Error {
    Error::user(format!(
        "a prediction of shape {:?} does not go with a target of {:?}",
        prediction.size(),
        target.size()
    ))
}
