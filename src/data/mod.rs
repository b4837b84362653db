//! What goes with a [`Source`](crate::Source): formats, rules for nulls, mixtures, samplers, joins, images, tokenizers, packing, series, tables of your own,
//! and the fit pass.

// From the bottom up: arrays, source, samples, tensor, manifest, and then fit, images, join, sampler, series, tokenizer and packing. The formats
// themselves are in the crate `epochflow-io`.
mod arrays;
mod fit;
mod images;
mod join;
mod manifest;
mod packing;
mod sampler;
pub(crate) mod samples;
mod series;
pub(crate) mod source;
mod tensor;
mod tokenizer;
mod too_long;

#[doc(inline)]
pub use epochflow_io::options::{DateOrder, Format};
#[doc(inline)]
pub use epochflow_io::table::Table;
pub use fit::{Fit, Fitted, Statistics, Vocabulary};
pub use images::Pixels;
pub use join::{Join, RepeatedKeys, Unmatched};
pub use packing::{Packed, Packing};
pub use sampler::Sampler;
pub use series::{Panel, Sequences};
pub use source::{Csv, Mixture, Nulls, StoppingStrategy};
pub use tokenizer::Tokenizer;
pub use too_long::TooLong;

pub(crate) use arrays::{RejectedRows, sum_of_numbers};
pub(crate) use epochflow_io::formats::record_checksum;
pub(crate) use epochflow_io::storage::Bucket;
pub(crate) use fit::{FEATURE, FitSummary, LABELS};
pub(crate) use images::{Findings, check_images, holds_images, spans_unit_range};
pub(crate) use join::{JoinKey, JoinRecord, JoinTable, Matches};
pub(crate) use manifest::{FileRecord, Manifest, Reader};
pub(crate) use packing::{Documents, IGNORED, Segments, TokenSum};
pub(crate) use sampler::{ClassCounts, SampleBy};
pub(crate) use samples::{
    DeviceBatch, Fraction, Permuted, ScatteredChunk, SortKey, is_held_out, repeated_id,
};
pub(crate) use source::{Pinned, Shares, TrainingSchema};
pub(crate) use tensor::{Code, Codes, NonFiniteInput, column_of};
pub(crate) use tokenizer::Tokenized;
