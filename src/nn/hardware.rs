//! Where a model runs, and in which numbers.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::Result;
use crate::device::count_gpus;

/// What the workers compute on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's cores.
    #[default]
    Cpu,
    /// NVIDIA GPUs, which a host's workers take in turn.
    Cuda,
}

/// The numbers in a model's products and convolutions. Weights, losses, gradient sums and
/// optimizers are always in `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// Single precision throughout.
    #[default]
    F32,
    /// As PyTorch's autocast to bfloat16.
    Bf16,
    /// As its autocast to float16, with a loss scale that all workers agree on.
    F16,
}

/// One worker's place.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub(crate) worker: usize,
    pub(crate) device: Device,
    pub(crate) precision: Precision,
}

impl DeviceKind {
    /// That of the worker with this number on its host.
    pub(crate) fn device(self, on_host: usize) -> Result<Device> {
        Ok(match self {
            Self::Cpu => Device::Cpu,
            Self::Cuda => Device::Cuda(on_host % count_gpus()?),
        })
    }
}

impl Precision {
    pub(super) fn kind(self) -> Kind {
        match self {
            Self::F32 => Kind::Float,
            Self::Bf16 => Kind::BFloat16,
            Self::F16 => Kind::Half,
        }
    }
}

/// In `f32` if it is in a narrower float, which sums and statistics must not be.
pub(super) fn widened(tensor: &Tensor) -> Result<Tensor> {
    Ok(match tensor.f_kind()? {
        Kind::Half | Kind::BFloat16 => tensor.f_to_kind(Kind::Float)?,
        _ => tensor.shallow_clone(),
    })
}
