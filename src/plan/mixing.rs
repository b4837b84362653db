//! How much each epoch of a mixture takes of each source.

use std::ops::Range;

use super::builder::{Plan, Selection};
use crate::data::{Shares, StoppingStrategy};
use crate::order::{Draw, Quota, SampleOrder, SourceBlocks, mixed_windows, quotas};
use crate::state::Epoch;
use crate::{Error, Result};

/// Each worker holds an epoch's draws, so repeats may add only so many.
const MOST_REPEATED_BLOCKS: u64 = 1 << 20;
/// A source's share of the tokens may differ from its weight by this fraction without a warning.
const SHARE_TOLERANCE: f64 = 0.05;

pub(super) struct Mixer<'a> {
    shares: &'a Shares,
    sources: Vec<Range<usize>>,
    /// Each block's rows or tokens.
    extents: Vec<u64>,
    /// Each source's rows or tokens.
    totals: Vec<u64>,
}

impl Plan {
    /// Returns the weights that the epochs follow, if there are any.
    pub(crate) fn shares(&self) -> Option<&Shares> {
        self.manifest.source.shares().filter(|_| matches!(self.selection, Selection::Weighted))
    }

    /// Returns `None` for a mixture whose tokens have yet to be counted, too.
    pub(super) fn mixer(&self) -> Option<Mixer<'_>> {
        let shares = self.shares()?;
        let extents = if shares.counts_tokens {
            self.block_tokens.as_ref()?.to_vec()
        } else {
            self.manifest.block_rows()
        };
        let sources: Vec<_> = self.manifest.source_blocks().collect();
        let totals = sources.iter().map(|blocks| extents[blocks.clone()].iter().sum()).collect();
        Some(Mixer { shares, sources, extents, totals })
    }

    /// Refuses a mixture that cannot be drawn, and returns a warning for each way in which it leaves out or repeats data.
    pub(crate) fn check_mixture(&self) -> Result<Vec<String>> {
        match self.mixer() {
            Some(mixer) => mixer.check(),
            None if self.shares().is_some() => {
                Err(Error::settings("only a pipeline can count a mixture's tokens; mix by rows"))
            }
            None => Ok(Vec::new()),
        }
    }

    /// Returns a warning if a complete epoch has not trained on the shares of tokens that the mixture promises.
    pub(crate) fn share_warning(&self, epoch: &Epoch) -> Option<String> {
        let shares = self.shares().filter(|shares| shares.counts_tokens && epoch.audit.untrained == 0)?;
        let (_, weights) = shares.weights.range(..=epoch.epoch).next_back()?;
        let tokens_per_weight = epoch.tokens as f64 / weights.iter().sum::<f64>();
        let (source, _) = epoch.sources.iter().zip(weights).find(|(source, weight)| {
            let expected = *weight * tokens_per_weight;
            let trained = source.tokens.as_ref().map_or(0, |tokens| tokens.trained());
            (trained as f64 - expected).abs() > SHARE_TOLERANCE * expected + 1.0
        })?;
        Some(format!(
            "the share of {:?} in an epoch's tokens was over {:.0}% off its weight, as happens when a stage drops other rows \
             in training than it did when the tokens were counted; epochs.jsonl has the shares",
            source.name,
            100.0 * SHARE_TOLERANCE
        ))
    }
}

impl Mixer<'_> {
    fn amounts(&self, weights: &[f64]) -> Vec<u64> {
        quotas(&self.totals, weights, self.shares.stopping == StoppingStrategy::AllExhausted)
    }

    fn quotas(&self, epoch: u64) -> Vec<Quota> {
        let mut quotas = vec![Quota { start: 0, amount: 0 }; self.totals.len()];
        let mut since = 0;
        let changes = self.shares.weights.range(..=epoch).map(|(&from, weights)| (from, Some(weights)));
        for (from, weights) in changes.chain([(epoch, None)]) {
            let epochs = u128::from(from - std::mem::replace(&mut since, from));
            for (quota, &total) in quotas.iter_mut().zip(&self.totals) {
                let end = u128::from(quota.start) + epochs * u128::from(quota.amount);
                quota.start = (end % u128::from(total.max(1))) as u64;
            }
            let amounts = weights.map(|weights| self.amounts(weights)).unwrap_or_default();
            quotas.iter_mut().zip(amounts).for_each(|(quota, amount)| quota.amount = amount);
        }
        quotas
    }

    pub(super) fn windows(&self, order: SampleOrder, epoch: u64, block_sizes: &[u64]) -> Vec<Vec<Draw>> {
        let mut size = 0.0;
        let mut sources = Vec::new();
        for ((blocks, quota), &total) in self.sources.iter().zip(self.quotas(epoch)).zip(&self.totals) {
            size += block_sizes[blocks.clone()].iter().sum::<u64>() as f64 * quota.amount as f64
                / total.max(1) as f64;
            sources.push((
                SourceBlocks { first: blocks.start as u32, extents: &self.extents[blocks.clone()] },
                quota,
            ));
        }
        let largest = || block_sizes.iter().copied().max().unwrap_or(1);
        let window = if order.buffer_rows == 0 { largest() } else { order.buffer_rows };
        mixed_windows(order, epoch, &sources, (size.round() as u64).div_ceil(window).max(1))
    }

    fn check(&self) -> Result<Vec<String>> {
        let Shares { names, counts_tokens, .. } = self.shares;
        let unit = if *counts_tokens { "tokens" } else { "rows" };
        if let Some((name, _)) = names.iter().zip(&self.totals).find(|(_, total)| **total == 0) {
            return Err(Error::data(format!(
                "the source {name:?} has no {unit}; check its path and the stages, or leave it out"
            )));
        }
        let mut warnings = Vec::new();
        for (epoch, weights) in &self.shares.weights {
            let amounts = self.amounts(weights);
            let mut passes = Vec::new();
            for (((name, amount), total), blocks) in
                names.iter().zip(&amounts).zip(&self.totals).zip(&self.sources)
            {
                if (amount.saturating_sub(1) / total).saturating_mul(blocks.len() as u64)
                    > MOST_REPEATED_BLOCKS
                {
                    return Err(Error::settings(format!(
                        "an epoch would repeat the source {name:?} {} times; lower its weight, or stop at the first source that runs out",
                        amount / total
                    )));
                }
                passes.extend(
                    (amount != total)
                        .then(|| format!("{:.1}% of {name:?}", 100.0 * *amount as f64 / *total as f64)),
                );
            }
            if !passes.is_empty() {
                let since = if *epoch > 0 { format!("from epoch {epoch} on, ") } else { String::new() };
                warnings.push(format!(
                    "{since}to keep the mixture's shares, each epoch trains on {}, and the next goes on where it stopped",
                    passes.join(" and ")
                ));
            }
        }
        Ok(warnings)
    }
}
