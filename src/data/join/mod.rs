//! A second source that is joined to the samples by key.

mod keys;
mod record;
mod settings;
mod table;

pub(crate) use keys::JoinKey;
pub(crate) use record::JoinRecord;
pub use settings::{Join, RepeatedKeys, Unmatched};
pub(crate) use table::{JoinTable, Matches};
