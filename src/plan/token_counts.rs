//! The tokens in each block of a mixture: counted for a random sample of blocks, and estimated for the rest.
//!
//! The sample grows until the estimate is good. It is the start of each source's ring, so the blocks that are drawn
//! first have exact counts.

use std::collections::BTreeMap;

use super::builder::Plan;
use crate::order::ring_order;

/// The first pass counts this much of each source, and all passes at most that much.
const FIRST_BYTES: u64 = 32 << 20;
const MOST_BYTES: u64 = 1 << 30;
/// The standard error of a source's tokens for each byte that is good enough, as a fraction of their value.
const GOOD_ERROR: f64 = 0.0025;

pub(crate) struct TokenCounts {
    /// The size of each block.
    bytes: Vec<u64>,
    /// Each source's blocks, in the order in which they are counted.
    sources: Vec<Vec<u32>>,
    pub(crate) counted: BTreeMap<u32, u64>,
}

/// What the counted blocks say of one source.
struct Estimate {
    blocks: usize,
    bytes: u64,
    tokens_per_byte: f64,
    /// The standard error of that, as a fraction of it.
    error: f64,
}

impl TokenCounts {
    pub(crate) fn new(plan: &Plan) -> Self {
        let sources = plan.manifest.source_blocks();
        let sources =
            sources.map(|blocks| ring_order(plan.key(), blocks.start as u32..blocks.end as u32).collect());
        Self { bytes: plan.manifest.block_bytes(), sources: sources.collect(), counted: BTreeMap::new() }
    }

    fn estimate(&self, source: &[u32]) -> Estimate {
        let sample =
            source.iter().map_while(|block| Some((self.bytes[*block as usize], *self.counted.get(block)?)));
        let blocks = sample.clone().count();
        let bytes = sample.clone().map(|(bytes, _)| bytes).sum::<u64>();
        let tokens = sample.clone().map(|(_, tokens)| tokens).sum::<u64>() as f64;
        let tokens_per_byte = tokens / bytes.max(1) as f64;
        let squares: f64 =
            sample.map(|(bytes, tokens)| (tokens as f64 - tokens_per_byte * bytes as f64).powi(2)).sum();
        let error = match blocks {
            _ if blocks == source.len() => 0.0,
            2.. if tokens > 0.0 => (squares * blocks as f64 / (blocks - 1) as f64).sqrt() / tokens,
            _ => f64::INFINITY,
        };
        Estimate { blocks, bytes, tokens_per_byte, error }
    }

    /// Returns the blocks that the next pass is to count, in ascending order. There are none once the counts will do.
    pub(crate) fn next_blocks(&self) -> Vec<u32> {
        let mut chosen = Vec::new();
        for source in &self.sources {
            let Estimate { blocks, mut bytes, error, .. } = self.estimate(source);
            let wanted = if error > GOOD_ERROR { (2 * bytes).clamp(FIRST_BYTES, MOST_BYTES) } else { 0 };
            chosen.extend(source[blocks..].iter().take_while(|&&block| {
                let has_room = bytes < wanted;
                bytes += self.bytes[block as usize];
                has_room
            }));
        }
        chosen.sort_unstable();
        chosen
    }

    /// Gives the plan each block's tokens. Returns a warning for each source whose estimate is still rough.
    pub(crate) fn apply_to(&self, plan: &mut Plan) -> Vec<String> {
        let mut tokens = vec![0; self.bytes.len()];
        let mut warnings = Vec::new();
        for (source, name) in self.sources.iter().zip(plan.shares().iter().flat_map(|shares| &shares.names)) {
            let Estimate { tokens_per_byte, error, .. } = self.estimate(source);
            for block in source {
                let estimate = ((self.bytes[*block as usize] as f64 * tokens_per_byte) as u64).max(1);
                tokens[*block as usize] = self.counted.get(block).copied().unwrap_or(estimate);
            }
            warnings.extend((error > GOOD_ERROR).then(|| {
                format!(
                    "the parts of {name:?} differ so much in their tokens for each byte that its share may be off by \
                     {:.1}% of itself; make a source of each kind of text",
                    200.0 * error.min(0.5)
                )
            }));
        }
        plan.block_tokens = Some(tokens.into());
        warnings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts a source of `len` blocks of 2 MiB, and returns how many were counted.
    fn counted(len: u32, tokens: impl Fn(u32) -> u64) -> usize {
        let sources = vec![(0..len).collect()];
        let mut counts =
            TokenCounts { bytes: vec![2 << 20; len as usize], sources, counted: BTreeMap::new() };
        while let blocks @ [_, ..] = &counts.next_blocks()[..] {
            counts.counted.extend(blocks.iter().map(|&block| (block, tokens(block))));
        }
        counts.counted.len()
    }

    #[test]
    fn the_more_the_blocks_differ_the_more_are_counted() {
        let spread = |by: u64| move |block: u32| 500_000 + by * u64::from(block % 2);
        assert_eq!(counted(10_000, spread(1000)), 16);
        assert_eq!(counted(10_000, spread(18_000)), 64);
        assert_eq!(counted(70, spread(200_000)), 70);
        assert_eq!(counted(10_000, spread(200_000)), 512);
    }
}
