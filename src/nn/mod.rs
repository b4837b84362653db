//! Models, layers and losses.
//!
//! A model is ordinary tch code. The layers here add what `tch::nn` cannot: results that do not
//! depend on the worker count.

mod bags;
mod batch_norm;
mod dense;
mod dropout;
mod embedding;
mod factory;
pub(crate) mod hardware;
mod init;
mod loss;
mod lstm;
mod meter;
mod model;
mod predictions;
mod replica;
mod resident;
mod rows;
mod terms;
mod torch_script;
mod vars;
mod weights;
mod weights_file;

pub use bags::Bags;
pub use batch_norm::BatchNorm;
pub use dense::Dense;
pub use dropout::Dropout;
pub use embedding::Embedding;
pub(crate) use factory::Factory;
pub(crate) use hardware::Placement;

pub use init::Init;
pub use loss::Loss;
pub use lstm::Lstm;
pub use meter::Meter;
pub(crate) use model::{Counts, Peers, SumTag};
pub use model::{MicroBatch, Model};
pub use predictions::Predictions;
pub(crate) use replica::{Gradient, Observation, Replica};
pub(crate) use resident::DeviceWeights;
pub(crate) use rows::{Rows, RowsRef};
pub(crate) use terms::HeadLoss;
pub use torch_script::TorchScript;
pub use vars::{Convention, Vars};
pub use weights::Weights;
pub(crate) use weights_file::{Entry, name_matches, to_safetensors};
