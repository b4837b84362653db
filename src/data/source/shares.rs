//! The weights of a mixture's sources, epoch by epoch.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use clap::ValueEnum;

use crate::{Error, Result};

/// What happens when a source of a [`Mixture`](crate::data::Mixture) runs out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum StoppingStrategy {
    /// The epoch ends, so it repeats nothing. The next one goes on where each other source stopped.
    #[default]
    FirstExhausted,
    /// The source starts again, until the last has run out. So every epoch has all the data, and some of it repeats.
    AllExhausted,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Shares {
    pub(crate) names: Vec<String>,
    /// The weights from each of these epochs on. The first is epoch 0.
    pub(crate) weights: BTreeMap<u64, Vec<f64>>,
    pub(crate) counts_tokens: bool,
    pub(crate) stopping: StoppingStrategy,
}

impl Shares {
    pub(super) fn check(&self) -> Result<()> {
        let mut seen = BTreeSet::new();
        if let Some(name) = self.names.iter().find(|name| !seen.insert(*name)) {
            return Err(Error::settings(format!("the mixture has {name:?} twice; give each source once")));
        }
        let fits = |weights: &Vec<f64>| {
            weights.len() == self.names.len()
                && weights.iter().all(|weight| weight.is_finite() && *weight >= 0.0)
                && weights.iter().any(|weight| *weight > 0.0)
        };
        match self.weights.values().find(|weights| !fits(weights)) {
            Some(weights) => Err(Error::settings(format!(
                "the sources {:?} have the weights {weights:?}; give each a number from 0 up, and one of them more than 0",
                self.names
            ))),
            None if self.names.is_empty() => Err(Error::settings("the mixture is empty; give it a source")),
            None => Ok(()),
        }
    }
}

/// This text is recorded with a run, and a resume compares it.
impl fmt::Display for Shares {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", if self.counts_tokens { "tokens" } else { "rows" })?;
        for (epoch, weights) in &self.weights {
            write!(formatter, " as {weights:?} from epoch {epoch},")?;
        }
        let last = if self.stopping == StoppingStrategy::AllExhausted { "last" } else { "first" };
        write!(formatter, " until the {last} source runs out")
    }
}
