//! Models, layers and losses.
//!
//! A model is ordinary tch code. The layers here add what `tch::nn` cannot: results that do not
//! depend on the worker count.

// A model declares its tensors on `vars`, is made of `layers`, and maps a `micro_batch` to a `loss`. The
// `factory` builds it, `weights` holds a process's one copy of its tensors, and a `replica` runs it on them.
mod batch_norm_mode;
mod factory;
mod gradient;
pub(crate) mod hardware;
mod hugging_face;
mod layers;
mod loss;
pub(crate) mod micro_batch;
mod model;
mod predictions;
mod replica;
mod sharded;
mod vars;
mod weights;

pub use crate::device::Activation;
pub use batch_norm_mode::BatchNormMode;
pub use hugging_face::{Pretrained, PretrainedModel, Task};
pub use layers::{
    AdaptiveAvgPool2d, Attention, AvgPool2d, Bags, BatchNorm, Conv2d, Conv2dBuilder, Dense, Dropout,
    Embedding, Exported, LayerNorm, LoraConfig, Lstm, MaxPool2d, Mixup, Normalize, Recompute, RmsNorm,
    Rotary, TorchScript,
};
pub use loss::Loss;
pub use micro_batch::MicroBatch;
pub use model::Model;
pub use predictions::Predictions;
pub use vars::{Convention, Init, Meter, Vars};
pub use weights::Weights;

pub(crate) use batch_norm_mode::BatchNormModes;
pub(crate) use factory::Factory;
pub(crate) use gradient::{Gradient, Rows, RowsRef};
pub(crate) use hardware::Placement;
pub(crate) use layers::check_exported;
pub(crate) use loss::HeadLoss;
pub(crate) use micro_batch::{Counts, Peers, Position, SumTag};
pub(crate) use replica::{Observation, Outcome, Replica};
pub(crate) use sharded::{ShardedTables, TableState};
pub(crate) use weights::{
    CHECKPOINT_WEIGHTS, Conversion, DeviceWeights, Entry, KeptWeights, MODEL, Piece, from_safetensors,
    name_matches, to_safetensors, weights_file,
};
