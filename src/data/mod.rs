//! What goes with a [`Source`]: formats, rules for nulls, images, series, tables of your own, and the fit pass.

mod cache;
mod changes;
mod codes;
mod columns;
mod constants;
mod delivery;
mod fit;
mod formats;
mod images;
mod limits;
mod listing;
mod loading;
mod manifest;
mod nesting;
mod opening;
mod outputs;
mod padding;
mod panel;
mod permuted;
mod reader;
mod rules;
pub(crate) mod samples;
mod schema;
mod sequences;
pub(crate) mod source;
mod storage;
mod tensors;
mod vectors;

pub(crate) use changes::FileRecord;
pub(crate) use codes::{Code, Codes};
pub(crate) use delivery::DeviceBatch;
pub(crate) use fit::{FEATURE, Summary};
pub use fit::{Fit, Fitted, Statistics, Vocabulary};
pub(crate) use formats::record_checksum;
pub use formats::{Csv, DateOrder, Format, Table};
pub use images::Pixels;
pub(crate) use manifest::Manifest;
pub(crate) use nesting::sum_of_numbers;
pub(crate) use outputs::column as column_of;
pub use panel::Panel;
pub(crate) use permuted::{Permuted, ScatteredChunk};
pub(crate) use reader::{Flaws, Reader};
pub use rules::Nulls;
pub(crate) use samples::{Samples, SortKey};

pub use sequences::Sequences;
pub(crate) use source::{Lineage, Source};

pub(crate) use storage::Bucket;
pub(crate) use tensors::Suspect;

/// The same cases in every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
