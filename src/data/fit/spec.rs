//! What to learn from the training data, as the user says it.

use arrow::datatypes::Schema;
use epochflow_io::columns::Finder;

use crate::Result;

/// The prefix of the name of a feature's copy of its column.
pub(crate) const FEATURE: &str = "the feature ";

/// Returns the name that users know: the feature's, or else the column's.
pub(super) fn plain_name(column: &str) -> &str {
    column.strip_prefix(FEATURE).unwrap_or(column)
}

/// What to learn from the training data before the first step, for [`Pipeline::fit`](crate::Pipeline::fit).
///
/// Nulls and NaN do not count, and stay as they are. A column of lists has statistics for each place in them.
///
/// ```
/// use epochflow::data::Fit;
///
/// let fit = Fit::new().standardize("age, hours").rescale("pixel*").index("city");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Fit {
    transforms: Vec<(String, Transform)>,
    pub(crate) includes_split: bool,
    pub(crate) always_refits: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Transform {
    Measure,
    Standardize,
    Rescale,
    Index { least_count: u64, most_words: usize },
}

impl Fit {
    /// Starts with nothing to learn.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes these columns' [`Statistics`](crate::data::Statistics), and leaves them as they are.
    pub fn measure(self, columns: &str) -> Self {
        self.with(columns, Transform::Measure)
    }

    /// Converts these columns to `f32` with a mean of 0 and a deviation of 1. A constant column becomes 0.
    pub fn standardize(self, columns: &str) -> Self {
        self.with(columns, Transform::Standardize)
    }

    /// Converts these columns to `f32` from 0 to 1. Other data may lie outside that.
    #[doc(alias = "min_max")]
    pub fn rescale(self, columns: &str) -> Self {
        self.with(columns, Transform::Rescale)
    }

    /// Replaces words or whole numbers, alone or in lists, by their `i64` index in a [`Vocabulary`](crate::data::Vocabulary).
    pub fn index(self, columns: &str) -> Self {
        self.index_common(columns, 1, usize::MAX)
    }

    /// Works like [`index`](Self::index), but keeps only the `most_words` most common of the words that occur
    /// at least `least_count` times.
    pub fn index_common(self, columns: &str, least_count: u64, most_words: usize) -> Self {
        self.with(columns, Transform::Index { least_count, most_words })
    }

    /// Also learns from the rows of a [validation split](crate::Trainer::validation_split), as a list of classes must.
    /// Without this they are left out, so that nothing leaks from them.
    pub fn including_validation_split(self) -> Self {
        Self { includes_split: true, ..self }
    }

    /// Learns from this run's data even if the [initial weights](crate::Trainer::init_weights) were fitted on these
    /// columns. It suits a result that no weight depends on. A resume and an evaluation still take the run's own.
    pub fn always_refit(self) -> Self {
        Self { always_refits: true, ..self }
    }

    pub(super) fn columns(&self) -> Vec<String> {
        self.transforms.iter().map(|(columns, _)| columns.clone()).collect()
    }

    fn with(mut self, columns: &str, transform: Transform) -> Self {
        self.transforms.push((columns.to_owned(), transform));
        self
    }

    /// Returns the notes by which a `Fitted` remembers that it has had this fit.
    pub(super) fn tasks(&self) -> impl Iterator<Item = String> {
        let kind = |transform: &Transform| {
            if matches!(transform, Transform::Index { .. }) { "words" } else { "numbers" }
        };
        self.transforms
            .iter()
            .map(move |(columns, transform)| format!("the {} of {columns}", kind(transform)))
    }

    pub(crate) fn indexes(&self) -> bool {
        self.transforms.iter().any(|(_, transform)| matches!(transform, Transform::Index { .. }))
    }

    /// Returns each column that is named, once, with the last transform that names it.
    pub(super) fn resolve(&self, schema: &Schema, may_lack: bool) -> Result<Vec<(usize, Transform)>> {
        let finder = Finder::new(schema);
        let mut chosen = std::collections::BTreeMap::new();
        for (wanted, transform) in &self.transforms {
            chosen.extend(finder.select_present(wanted, may_lack)?.into_iter().map(|at| (at, *transform)));
        }
        Ok(chosen.into_iter().collect())
    }
}
