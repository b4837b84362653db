//! What goes with a [`Source`](crate::Source): formats, rules for nulls, images, tokenizers, series, tables of your own,
//! and the fit pass.

// From the bottom up: arrays, source, samples, tensor, manifest, and then fit, series and tokenizer. The formats
// themselves are in the crate `epochflow-io`.
mod arrays;
mod fit;
mod manifest;
pub(crate) mod samples;
mod series;
pub(crate) mod source;
mod tensor;
mod tokenizer;

#[doc(inline)]
pub use epochflow_io::options::{DateOrder, Format};
#[doc(inline)]
pub use epochflow_io::table::Table;
pub use fit::{Fit, Fitted, Statistics, Vocabulary};
pub use series::{Panel, Sequences};
pub use source::{Csv, Nulls};
pub use tensor::Pixels;
pub use tokenizer::{Tokenizer, TooLong};

pub(crate) use arrays::{RejectedRows, sum_of_numbers};
pub(crate) use epochflow_io::formats::record_checksum;
pub(crate) use epochflow_io::storage::Bucket;
pub(crate) use fit::{FEATURE, FitSummary};
pub(crate) use manifest::{FileRecord, Manifest, Reader};
pub(crate) use samples::{DeviceBatch, Permuted, ScatteredChunk, SortKey};
pub(crate) use source::TrainingSchema;
pub(crate) use tensor::{Code, Codes, NonFiniteInput, column_of};
pub(crate) use tokenizer::Tokenized;
