//! A process's one copy of the model's state: parameters in a flat buffer, each embedding table in
//! one of its own, and buffers as bytes. A [sharded](super::sharded) table has only this process's rows.
//!
//! On GPUs each worker has a [`DeviceWeights`] copy of the parameters, and the host's copy only holds their
//! initial values.

mod buffers;
mod building;
mod file;
mod gpu;
mod handle;
mod kept;
mod origin;
mod parameter;
mod piece;
mod pretrained;
mod safetensors;

pub(super) use self::buffers::ReplicaBuffers;
pub(crate) use self::gpu::DeviceWeights;
pub use self::handle::Weights;
pub(super) use self::handle::matches_any;
pub(crate) use self::handle::name_matches;
pub(crate) use self::kept::KeptWeights;
pub(crate) use self::piece::Piece;
pub(crate) use self::pretrained::{CHECKPOINT_WEIGHTS, Conversion, MODEL, weights_file};
pub(super) use self::safetensors::Reader;
pub(crate) use self::safetensors::{Entry, from_safetensors, to_safetensors};
