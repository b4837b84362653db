//! The layers, one to a file or folder. A new one goes here, and is re-exported from `nn`.
//!
//! A layer declares its tensors on `Vars`, under PyTorch's names. To be independent of the worker count, it
//! takes random numbers and batch statistics from the `MicroBatch`.

mod attention;
mod bags;
mod batch_norm;
mod convolution;
mod dense;
mod dropout;
mod embedding;
mod exported;
mod fixed_modes;
mod lstm;
mod mixup;
mod normalize;
mod norms;
mod pooling;
mod recompute;
mod rotary;
mod torch_script;

pub use attention::Attention;
pub use bags::Bags;
pub use batch_norm::BatchNorm;
pub(super) use batch_norm::handle_batch_norm;
pub use convolution::{Conv2d, Conv2dBuilder};
pub use dense::Dense;
pub use dropout::Dropout;
pub use embedding::Embedding;
pub(super) use exported::EXPORTED_FILES;
pub(crate) use exported::check_exported;
pub use exported::{Exported, LoraConfig};
pub use lstm::Lstm;
pub use mixup::Mixup;
pub use normalize::Normalize;
pub use norms::{LayerNorm, RmsNorm};
pub use pooling::{AdaptiveAvgPool2d, AvgPool2d, MaxPool2d};
pub use recompute::Recompute;
pub use rotary::Rotary;
pub use torch_script::TorchScript;
