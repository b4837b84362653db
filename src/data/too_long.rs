//! The rule for a row that has too many tokens.

use clap::ValueEnum;
use serde::Serialize;

use super::arrays::RejectedRows;

/// What becomes of a row with more tokens than a [tokenizer's limit](super::Tokenizer::max_length), or than a
/// [sequence](super::Packing::too_long).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[doc(alias = "truncation")]
pub enum TooLong {
    /// It is a [bad row](crate::Source::skip_bad_rows), which ends the run unless those are skipped.
    Error,
    /// Its end is cut off, with a warning. Of a pair, a tokenizer cuts the longer text first, and keeps special tokens.
    Truncate,
    /// It is left out, with a warning, and the audit counts it as dropped.
    Drop,
    /// It goes on in other sequences, so no token is lost. Only packing can do this.
    Split,
}

impl TooLong {
    /// Rejects a row if the rule says so, and returns any warning about it. `excess` gives its length and the limit.
    pub(super) fn apply(self, row: usize, excess: String, rejected: &mut RejectedRows) -> Option<String> {
        let fate = match self {
            Self::Error => {
                rejected.bad.insert(row, format!("it has {excess}; raise the limit, or truncate"));
                return None;
            }
            Self::Split => return None,
            Self::Truncate => "truncated",
            Self::Drop => {
                rejected.skipped.insert(row);
                "left out"
            }
        };
        Some(format!("has {excess}, so it and all such rows are {fate}"))
    }
}
