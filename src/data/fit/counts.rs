//! A column's words with their counts: which make a vocabulary, and whether another's fits them.

use std::cmp::Reverse;
use std::collections::HashMap;

use epochflow_io::errors::excerpt;
use serde::{Deserialize, Serialize};

use super::fitted::Vocabulary;
use super::spec::{FEATURE, plain_name};
use crate::{Error, Result};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Words {
    pub(super) counts: HashMap<String, u64>,
    pub(super) least_count: u64,
    pub(super) most_words: usize,
}

impl Words {
    /// Returns the words that a vocabulary keeps, in its order.
    pub(super) fn kept(&self) -> impl Iterator<Item = &str> {
        let mut counts: Vec<_> =
            self.counts.iter().filter(|(_, count)| **count >= self.least_count).collect();
        counts.sort_unstable_by_key(|&(word, count)| (Reverse(count), word));
        counts.into_iter().take(self.most_words).map(|(word, _)| &word[..])
    }

    /// Returns a warning if `earlier` lacks a word that a fresh vocabulary would have, or all words.
    ///
    /// Several words that all become 0 are an error, since as labels they would be learnt to perfection.
    /// A feature is never a label.
    pub(super) fn check_against(&self, earlier: &Vocabulary, column: &str) -> Result<Option<String>> {
        let is_unknown = |word: &str| earlier.index(word) == 0;
        let unknown: Vec<_> = self.counts.iter().filter(|(word, _)| is_unknown(word)).collect();
        let Some((example, _)) = unknown.iter().min_by_key(|&&(word, count)| (Reverse(count), word)) else {
            return Ok(None);
        };
        let lacks_all = unknown.len() == self.counts.len() && !earlier.words().is_empty();
        if !lacks_all && !self.kept().any(is_unknown) {
            return Ok(None);
        }
        let name = plain_name(column);
        let problem = format!(
            "the model's vocabulary of {name:?} lacks {} of its {} training values, such as {}, and gives them \
             the index 0; to replace one from --init-weights, give --refit {name:?} and name the tensors that \
             it sizes in --new-weights; beside an earlier phase's, index a column of another name",
            unknown.iter().map(|&(_, count)| count).sum::<u64>(),
            self.counts.values().sum::<u64>(),
            excerpt(example)
        );
        if lacks_all && self.counts.len() > 1 && !column.starts_with(FEATURE) {
            Err(Error::settings(problem))
        } else {
            Ok(Some(problem))
        }
    }
}
