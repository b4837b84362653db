//! Files to Arrow batches to tensors. Nothing here knows Timely.

mod columns;
mod idx;
mod listing;
mod manifest;
mod memory;
mod outputs;
mod parquet;
mod samples;
mod source;
mod table;
mod tensors;

pub(crate) use manifest::{Manifest, Reader};
pub(crate) use samples::Place;
pub use samples::Samples;
pub use source::Source;
pub(crate) use tensors::Suspect;
