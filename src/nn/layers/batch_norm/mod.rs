//! Batch normalisation over the whole batch: our layer, and the same for libtorch's.

mod layer;
mod libtorch;
mod statistics;

pub use layer::BatchNorm;
pub(in crate::nn) use libtorch::handle_batch_norm;
