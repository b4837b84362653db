//! Several sources that are trained on together, by weight.

use super::builder::{Location, Source};
use super::shares::{Shares, StoppingStrategy};
use crate::error::without_secrets;

/// Sources with their shares of each epoch, and of each shuffled window. It converts to a [`Source`].
///
/// The sources must have the same columns. Each may have its own format, and takes what it does not set from the
/// source that the mixture becomes. The audit and the logs count each by its name.
///
/// ```
/// use epochflow::Source;
/// use epochflow::data::Mixture;
///
/// let mixture = Mixture::by_tokens().source("web", "crawl/*.parquet", 0.9).source("books", "books", 0.1);
/// let corpus = Source::from(mixture.weights_from_epoch(3, [0.5, 0.5])).documents("text");
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias("interleave_datasets", "blend", "mix"))]
pub struct Mixture {
    sources: Vec<Source>,
    shares: Shares,
}

impl Mixture {
    /// Starts a mixture whose weights are shares of the rows that are read, before any stage.
    pub fn by_rows() -> Self {
        Self { sources: Vec::new(), shares: Shares::default() }
    }

    /// Starts a mixture whose weights are shares of the tokens that are [packed](crate::Pipeline::pack).
    ///
    /// Before training, the tokens of a random sample of each source are counted, and the rest are estimated from its size.
    pub fn by_tokens() -> Self {
        Self { sources: Vec::new(), shares: Shares { counts_tokens: true, ..Shares::default() } }
    }

    /// Adds a source. The weights need not add up to 1.
    pub fn source(mut self, name: &str, source: impl Into<Source>, weight: f64) -> Self {
        self.sources.push(source.into());
        self.shares.names.push(without_secrets(name));
        self.shares.weights.entry(0).or_default().push(weight);
        self
    }

    /// Gives the sources other weights from an epoch on, which is counted from 0 over the whole run.
    pub fn weights_from_epoch(mut self, epoch: u64, weights: impl IntoIterator<Item = f64>) -> Self {
        self.shares.weights.insert(epoch, weights.into_iter().collect());
        self
    }

    /// Chooses what happens when a source runs out. By default the epoch ends.
    pub fn stopping_strategy(mut self, strategy: StoppingStrategy) -> Self {
        self.shares.stopping = strategy;
        self
    }
}

impl From<Mixture> for Source {
    fn from(mixture: Mixture) -> Self {
        Self::at(Location::Mixture(mixture.sources, mixture.shares))
    }
}
