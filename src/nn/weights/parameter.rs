//! A parameter's name, shape and place in memory.

use std::ops::Range;
use std::sync::Arc;

use crate::device::Flat;

/// One trainable tensor. In a model's list, the embedding tables come after all other parameters.
pub(crate) struct Parameter {
    pub(crate) name: String,
    pub(crate) shape: Vec<i64>,
    /// The floats that it occupies in its flat buffer.
    pub(crate) range: Range<usize>,
    /// An embedding table's own flat buffer, with a shard of whole rows for each worker.
    pub(crate) table: Option<Arc<Flat>>,
}
