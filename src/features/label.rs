//! Labels of two classes, as numbers or as words.

use serde::Deserialize;
use tch::{Kind, Tensor};

use super::word::Word;
use crate::{Result, Samples};

/// A binary label: a column of 0 and 1, or of the words that are listed. It deserializes from `column`, and
/// perhaps `positive` and `negative`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Label {
    column: String,
    #[serde(default)]
    positive: Vec<Word>,
    #[serde(default)]
    negative: Vec<Word>,
}

impl Label {
    /// Returns the name of the label's column.
    pub fn column(&self) -> &str {
        &self.column
    }

    /// Returns the labels as `[rows, 1]` floats of 0 and 1. Any other value is an error, never a silent 0.
    pub fn read(&self, samples: &Samples) -> Result<Tensor> {
        let Self { column, positive, negative } = self;
        if positive.is_empty() && negative.is_empty() {
            return Ok(samples.classes(column, 2)?.f_to_kind(Kind::Float)?.f_unsqueeze(1)?);
        }
        let spelt =
            [positive, negative].map(|words| words.iter().flat_map(Word::spellings).collect::<Vec<_>>());
        let labels = samples.map_codes(column, |row, code| {
            let is_among = |words: &[Vec<u8>]| code.with_bytes(|found| words.iter().any(|word| word == found));
            match (is_among(&spelt[0]), is_among(&spelt[1])) {
                (true, false) => Ok(1_f32),
                (false, true) => Ok(0.0),
                _ => Err(samples.error(row, format!(
                    "column {column:?} is {:?}; list it as either `positive`, {positive:?}, or `negative`, {negative:?}",
                    code.text()
                ))),
            }
        })?;
        Ok(Tensor::f_from_slice(&labels)?.f_unsqueeze(1)?)
    }
}
