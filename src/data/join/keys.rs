//! The keys that a join compares. They are whole values, so no hash can make a false match.

use std::fmt;

use arrow::compute::cast;
use arrow::datatypes::DataType;
use epochflow_io::errors::excerpt;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::Result;
use crate::data::samples::Samples;
use crate::data::tensor::{Code, Codes};
use crate::order::Key;

/// Text that is exactly a number's digits is that number, since the two sources may have different formats.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum JoinKey {
    /// A null matches nothing.
    Null,
    Whole(i64),
    Text(Box<[u8]>),
}

impl JoinKey {
    /// Whether it is a text such as 007, which no number matches.
    pub(super) fn is_zero_padded(&self) -> bool {
        matches!(self, Self::Text(text) if text.starts_with(b"0") && text.iter().all(u8::is_ascii_digit))
    }

    /// Returns a number that spreads the keys evenly over the workers.
    pub(crate) fn route(&self) -> u64 {
        match self {
            Self::Null => 0,
            Self::Whole(number) => Key::new(*number as u64).bits(),
            Self::Text(bytes) => XxHash3_64::oneshot(bytes),
        }
    }
}

impl fmt::Display for JoinKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => formatter.write_str("null"),
            Self::Whole(number) => number.fmt(formatter),
            Self::Text(bytes) => excerpt(&String::from_utf8_lossy(bytes)).fmt(formatter),
        }
    }
}

impl Samples {
    pub(crate) fn join_keys(&self, column: &str) -> Result<Vec<JoinKey>> {
        let values = self.column(column)?;
        // A `u64` above `i64::MAX` can be a key only as text.
        let is_wide = *values.data_type() == DataType::UInt64;
        let codes =
            Codes::new(self, column, &if is_wide { cast(values, &DataType::Utf8)? } else { values.clone() })?;
        let key = |row| {
            let mut codes = codes.of(row).map(Code::parsed);
            match (codes.next(), codes.next()) {
                (None, _) => Ok(JoinKey::Null),
                (Some(Code::Whole(number)), None) => Ok(JoinKey::Whole(number)),
                (Some(Code::Text(bytes)), None) => Ok(JoinKey::Text(bytes.into())),
                _ => {
                    Err(self.error(row, format!("column {column:?} has several keys; give one for each row")))
                }
            }
        };
        (0..self.len()).map(key).collect()
    }
}
