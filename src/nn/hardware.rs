//! Where a model runs, at which precision, and how its gradients travel.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind};

use crate::Result;
use crate::device::count_gpus;

/// The kind of device that the workers compute on.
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

/// The floating-point type of a model's products and convolutions. Weights, losses, gradient sums and
/// optimizers are always in `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[doc(alias("autocast", "amp"))]
pub enum Precision {
    /// Single precision, with PyTorch's default on GPUs: only cuDNN's convolutions and RNNs use TF32.
    #[default]
    F32,
    /// As PyTorch's autocast to bfloat16.
    Bf16,
    /// As its autocast to float16, with a loss scale that all workers agree on.
    F16,
    /// As f32, but on GPUs the products use TF32 too.
    Tf32,
}

/// The type of the gradients and updates that travel between processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[doc(alias("compression", "bf16_compress_hook"))]
pub enum WireFormat {
    /// Nothing is rounded.
    #[default]
    F32,
    /// Half the bytes. The optimizer keeps master weights in `f32`. One worker rounds as many would, so the
    /// result does not depend on their number.
    Bf16,
}

/// The device and the precision that one worker computes with.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub(crate) worker: usize,
    pub(crate) device: Device,
    pub(crate) precision: Precision,
}

impl DeviceKind {
    /// Returns the device of the worker that has this index on its host.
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
            Self::F32 | Self::Tf32 => Kind::Float,
            Self::Bf16 => Kind::BFloat16,
            Self::F16 => Kind::Half,
        }
    }
}
