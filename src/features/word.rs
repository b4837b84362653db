//! A value that a feature file lists.

use serde::Deserialize;

/// TOML's text, whole number or boolean.
#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "a word, a whole number, true or false")]
pub(super) enum Word {
    Text(String),
    Whole(i64),
    Truth(bool),
}

impl Word {
    /// Returns the texts that stand for this word in a column. A column of booleans reads as 0 and 1.
    pub(super) fn spellings(&self) -> impl Iterator<Item = Vec<u8>> + use<> {
        let text = self.text();
        let digit = ["false", "true"].iter().position(|truth| text.eq_ignore_ascii_case(truth));
        [text].into_iter().chain(digit.map(|digit| digit.to_string())).map(String::into_bytes)
    }

    fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Whole(number) => number.to_string(),
            Self::Truth(truth) => truth.to_string(),
        }
    }
}

impl std::fmt::Debug for Word {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.text().fmt(formatter)
    }
}
