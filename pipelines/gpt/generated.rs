//! Generated stories, for a run with no data.

use std::sync::Arc;

use epochflow::Rng;
use epochflow::arrow::array::{ArrayRef, RecordBatch, StringArray};
use epochflow::prelude::*;

const WHO: [&str; 5] = ["The fox", "A sailor", "My aunt", "The old king", "One small robot"];
const DID: [&str; 5] = ["found", "painted", "carried", "lost", "dreamt of"];
const WHAT: [&str; 5] = ["a lantern", "three apples", "the map", "a silver key", "some bread"];
const WHERE: [&str; 4] = ["by the river", "in the garden", "at dawn", "under the bridge"];

/// Returns `count` documents. All sentences of one have the same subject.
pub fn stories(column: &str, count: u64, seed: u64) -> Result<Source> {
    let story = |at| {
        let mut rng = Rng::keyed(&[seed, at]);
        let sentences = 1 + rng.below(5);
        let mut pick = |words: &[&'static str]| words[rng.below(words.len() as u64) as usize];
        let who = pick(&WHO);
        (0..sentences)
            .map(|_| format!("{who} {} {} {}.\n", pick(&DID), pick(&WHAT), pick(&WHERE)))
            .collect::<String>()
    };
    let texts: ArrayRef = Arc::new(StringArray::from_iter_values((0..count).map(story)));
    Ok(Source::batches([RecordBatch::try_from_iter([(column, texts)])?]))
}
