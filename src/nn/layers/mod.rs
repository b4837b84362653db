//! The layers, one to a file or folder. A new one goes here, and is re-exported from `nn`.
//!
//! A layer declares its tensors on `Vars`, under PyTorch's names. To be independent of the worker count, it
//! takes random numbers and batch statistics from the `MicroBatch`.

mod bags;
mod batch_norm;
mod dense;
mod dropout;
mod embedding;
mod lstm;
mod torch_script;

pub use bags::Bags;
pub use batch_norm::BatchNorm;
pub use dense::Dense;
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use lstm::Lstm;
pub use torch_script::TorchScript;
