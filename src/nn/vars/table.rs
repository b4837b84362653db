//! The declaration of an embedding table, which links its layer to the process's weights.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use tch::Tensor;

use super::init::Init;
use crate::device::Flat;
use crate::nn::gradient::Gradient;
use crate::nn::sharded::{IdSource, ShardedTables};
use crate::order::Key;

/// One replica's handle to an embedding table. Building a model never allocates the table's weights.
pub(in crate::nn) struct Table {
    pub(in crate::nn) name: String,
    pub(in crate::nn) shape: [i64; 2],
    pub(in crate::nn) init: Init,
    /// The key of the initial values.
    pub(in crate::nn) key: Key,
    /// The process's copy of the weights. It is set when the replica is bound to them.
    pub(in crate::nn) host_weights: OnceLock<Arc<Flat>>,
    /// The way to the other rows and the table's index among the parameters, if that copy has only some.
    pub(in crate::nn) sharded: OnceLock<(Arc<ShardedTables>, usize)>,
    /// Where its ids come from, if its layer knows.
    pub(in crate::nn) id_source: OnceLock<IdSource>,
    /// The worker's copy of the weights, if the worker is on a GPU.
    pub(in crate::nn) device_weights: Mutex<Option<Tensor>>,
    /// A scalar that stands for the table in autograd.
    pub(in crate::nn) anchor: Mutex<Tensor>,
    /// The gradient that the current backward pass has accumulated.
    pub(in crate::nn) gradient: Mutex<Option<Gradient>>,
}

impl fmt::Debug for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Embedding").field(&self.name).field(&self.shape).finish()
    }
}
