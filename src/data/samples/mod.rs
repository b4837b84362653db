//! The item that flows through the dataflow: a chunk of rows in Arrow columns, with their ids.

mod chunk;
mod device_batch;
mod keys;
mod lineage;
mod permuted;
mod wire;

pub use self::chunk::Samples;
pub(crate) use self::chunk::{SortKey, is_held_out, repeated_id};
pub(crate) use self::device_batch::DeviceBatch;
pub(super) use self::device_batch::{Request, Requests};
pub(crate) use self::lineage::{Fraction, RowKind};
pub(crate) use self::permuted::{Permuted, ScatteredChunk};
