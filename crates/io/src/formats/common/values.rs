//! What CSV and JSON Lines share in reading a value.

use std::borrow::Cow;

use unicode_normalization::{UnicodeNormalization, is_nfc};

/// Whether `cell` marks a missing value. Text columns do not ask, since there `NA` may be Namibia.
pub(crate) fn is_missing(cell: &[u8]) -> bool {
    const MARKS: [&str; 14] =
        ["", "na", "n/a", "nan", "-nan", "nat", "null", "none", "<na>", "#n/a", "\\n", "?", "-", "."];
    cell.len() <= 4 && MARKS.iter().any(|mark| cell.eq_ignore_ascii_case(mark.as_bytes()))
}

/// Gives each accented letter one spelling, so that equal words compare equal.
pub(crate) fn to_nfc(text: &str) -> Cow<'_, str> {
    if text.is_ascii() || is_nfc(text) { text.into() } else { text.nfc().collect() }
}
