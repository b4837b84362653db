//! Attention's forward and backward pass on one sample.

use std::ops::Range;

use super::operands::{Heads, Rules, Shape};
use crate::kernels::copy::copy_rows;
use crate::kernels::cpu::{Cpu, dispatch};
use crate::kernels::prefetch::{Lines, Prefetcher};
use crate::kernels::rows::split_range;
use crate::kernels::softmax::softmax;
use crate::kernels::tile::{Output, multiply_unpacked};
use crate::kernels::vector::{Vector, starts};
use crate::matrix::{Matrix, Write};
use crate::memory::FloatsMut;
use epochflow_core::Result;
use epochflow_core::order::skip_draws;

/// The queries in a block.
const BLOCK: usize = 32;

/// Room for a matrix whose rows can be read as whole vectors.
struct Padded {
    values: FloatsMut,
    shape: [usize; 2],
    stride: usize,
}

impl Padded {
    fn new(rows: usize, columns: usize) -> Result<Self> {
        // Rows that are an odd number of cache lines apart do not evict one another.
        let stride = columns.next_multiple_of(16) | 16;
        Ok(Self { values: FloatsMut::scratch(rows * stride)?, shape: [rows, columns], stride })
    }

    fn fill(&mut self, cpu: Cpu, source: Matrix) {
        copy_rows(cpu, source, &mut self.values, |row| row * self.stride);
    }

    fn block(&self, rows: Range<usize>, columns: Range<usize>) -> Matrix<'_> {
        Matrix { values: &self.values, shape: self.shape, strides: [self.stride, 1] }.block(rows, columns)
    }

    fn rows(&self, rows: Range<usize>) -> Matrix<'_> {
        self.block(rows, 0..self.shape[1])
    }

    /// Sets its top left corner to `left` times some columns of `right`.
    fn set_product(
        &mut self,
        multiplier: &mut Multiplier,
        left: Matrix,
        right: &Self,
        columns: Range<usize>,
    ) {
        multiplier.run(
            left,
            right.block(0..right.shape[0], columns),
            &mut self.values,
            self.stride,
            Write::Set,
        );
    }

    #[inline(always)]
    fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.stride]
    }
}

/// Runs the products of one head, and meanwhile fetches the operands of the next.
struct Multiplier {
    cpu: Cpu,
    prefetcher: Prefetcher,
}

impl Multiplier {
    /// The rows of the result start `stride` apart.
    fn run(&mut self, left: Matrix, right: Matrix, result: &mut [f32], stride: usize, write: Write) {
        let output = Output { values: result, write, is_cached: true };
        multiply_unpacked(self.cpu, left, right, output, stride, &mut self.prefetcher);
    }
}

/// Some queries of one head, and the keys that any of them sees.
struct Block {
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

/// The work on one sample.
pub(super) struct Row<'a> {
    pub(super) shape: Shape,
    pub(super) rules: &'a Rules,
    pub(super) operands: &'a [Heads; 3],
    pub(super) row: usize,
}

impl Row<'_> {
    pub(super) fn forward(&self, output: &mut [f32]) -> Result<()> {
        let Shape { cpu, heads, key_heads, keys, width, value_width, .. } = self.shape;
        let [query, key, value] = self.operands;
        let (mut transposed_keys, mut values) = (Padded::new(width, keys)?, Padded::new(keys, value_width)?);
        let mut weights = Padded::new(BLOCK, keys)?;
        for key_head in 0..key_heads {
            let mut multiplier = self.multiplier(key_head);
            transposed_keys.fill(cpu, key.get(self.row, key_head).transposed());
            values.fill(cpu, value.get(self.row, key_head));
            for block in self.blocks(key_head) {
                let queries = query.get(self.row, block.head).block(block.queries.clone(), 0..width);
                weights.set_product(&mut multiplier, queries, &transposed_keys, block.keys.clone());
                dispatch!(cpu, self.scores_to_weights::<V>(&block, &mut weights));
                let weights = weights.block(0..block.queries.len(), 0..block.keys.len());
                let output = &mut output[(block.queries.start * heads + block.head) * value_width..];
                multiplier.run(weights, values.rows(block.keys), output, heads * value_width, Write::Set);
            }
        }
        Ok(())
    }

    pub(super) fn backward(
        &self,
        gradient: &Heads,
        [d_query, d_key, d_value]: [&mut [f32]; 3],
    ) -> Result<()> {
        let Shape { cpu, heads, key_heads, keys: length, width, value_width, .. } = self.shape;
        let [query, key, value] = self.operands;
        let (mut keys, mut transposed_keys) = (Padded::new(length, width)?, Padded::new(width, length)?);
        let mut transposed_values = Padded::new(value_width, length)?;
        let (mut queries, mut d_output) = (Padded::new(BLOCK, width)?, Padded::new(BLOCK, value_width)?);
        let (mut weights, mut d_scores) = (Padded::new(BLOCK, length)?, Padded::new(BLOCK, length)?);
        let mut factors = vec![1.0; weights.stride];
        d_key.fill(0.0);
        d_value.fill(0.0);
        for key_head in 0..key_heads {
            let mut multiplier = self.multiplier(key_head);
            keys.fill(cpu, key.get(self.row, key_head));
            transposed_keys.fill(cpu, key.get(self.row, key_head).transposed());
            transposed_values.fill(cpu, value.get(self.row, key_head).transposed());
            for block in self.blocks(key_head) {
                queries.fill(cpu, query.get(self.row, block.head).block(block.queries.clone(), 0..width));
                d_output.fill(
                    cpu,
                    gradient.get(self.row, block.head).block(block.queries.clone(), 0..value_width),
                );
                let [queries, d_output] =
                    [&queries, &d_output].map(|padded| padded.rows(0..block.queries.len()));
                weights.set_product(&mut multiplier, queries, &transposed_keys, block.keys.clone());
                d_scores.set_product(&mut multiplier, d_output, &transposed_values, block.keys.clone());
                dispatch!(cpu, self.through_softmax::<V>(&block, &mut weights, &mut d_scores, &mut factors));

                let [weights, d_scores] =
                    [&weights, &d_scores].map(|padded| padded.block(0..queries.rows(), 0..block.keys.len()));
                let first_key = block.keys.start * key_heads + key_head;
                let d_value = &mut d_value[first_key * value_width..];
                multiplier.run(weights.transposed(), d_output, d_value, key_heads * value_width, Write::Add);
                multiplier.run(
                    d_scores.transposed(),
                    queries,
                    &mut d_key[first_key * width..],
                    key_heads * width,
                    Write::Add,
                );
                let d_query = &mut d_query[(block.queries.start * heads + block.head) * width..];
                multiplier.run(d_scores, keys.rows(block.keys), d_query, heads * width, Write::Set);
            }
        }
        Ok(())
    }

    fn multiplier(&self, key_head: usize) -> Multiplier {
        let Shape { cpu, rows, heads, key_heads, .. } = self.shape;
        let next = self.row * key_heads + key_head + 1;
        let (row, key_head) = (next / key_heads, next % key_heads);
        let mut prefetcher = Prefetcher::default();
        if row < rows {
            let [query, key, value] = self.operands;
            prefetcher.soon = Lines::of(key.get(row, key_head));
            prefetcher.later =
                [value.get(row, key_head), query.get(row, key_head * heads / key_heads)].map(Lines::of);
        }
        Multiplier { cpu, prefetcher }
    }

    /// Returns the blocks of the heads that share these keys.
    fn blocks(&self, key_head: usize) -> impl Iterator<Item = Block> {
        let group = self.shape.heads / self.shape.key_heads;
        (key_head * group..(key_head + 1) * group).flat_map(move |head| {
            split_range(0..self.shape.queries, BLOCK).map(move |queries| Block {
                head,
                keys: self.seen_by(head, queries.clone()),
                queries,
            })
        })
    }

    /// Returns a range of keys that starts on a vector, and has at least one.
    fn seen_by(&self, head: usize, queries: Range<usize>) -> Range<usize> {
        let limit = if self.rules.is_causal { self.shape.keys.min(queries.end) } else { self.shape.keys };
        let Some(visible) = &self.rules.visible else { return 0..limit };
        let mut is_seen = vec![0; limit];
        for query in queries {
            is_seen
                .iter_mut()
                .zip(visible.get(self.row, head, query))
                .for_each(|(is_seen, flag)| *is_seen |= flag);
        }
        let start = is_seen.iter().position(|&flag| flag != 0).unwrap_or(0);
        start / 16 * 16..is_seen.iter().rposition(|&flag| flag != 0).unwrap_or(0) + 1
    }

    /// Turns one query's scores into probabilities. It returns the count, in whole vectors, past which all are zero.
    #[inline(always)]
    fn probabilities<V: Vector>(&self, block: &Block, query: usize, scores: &mut [f32]) -> usize {
        let end = if self.rules.is_causal { block.keys.end.min(query + 1) } else { block.keys.end };
        let seen = end.saturating_sub(block.keys.start);
        if let Some(visible) = &self.rules.visible {
            for (score, &flag) in
                scores[..seen].iter_mut().zip(&visible.get(self.row, block.head, query)[block.keys.start..])
            {
                *score = if flag == 0 { f32::NEG_INFINITY } else { *score };
            }
        }
        let len = seen.next_multiple_of(V::LANES);
        if len > seen {
            V::load_or(&scores[len - V::LANES..seen], f32::NEG_INFINITY).store(&mut scores[len - V::LANES..]);
        }
        softmax::<V>(&mut scores[..len], self.rules.scale);
        clear::<V>(scores, len..block.keys.len());
        len
    }

    /// Fills in one query's dropout mask, if there is any dropout.
    #[inline(always)]
    fn draw(&self, block: &Block, query: usize, factors: &mut [f32], apply: impl Fn(&mut f32, f32)) {
        let Some((rate, keys)) = &self.rules.dropout else { return };
        let mut rng = keys[self.row].with(block.head as u64).with(query as u64).rng();
        skip_draws(&mut rng, block.keys.start as u64);
        for factor in factors {
            apply(factor, rate.factor(&mut rng));
        }
    }

    #[inline(always)]
    fn scores_to_weights<V: Vector>(&self, block: &Block, scores: &mut Padded) {
        for (at, query) in block.queries.clone().enumerate() {
            let scores = scores.row_mut(at);
            let len = self.probabilities::<V>(block, query, scores);
            self.draw(block, query, &mut scores[..len], |weight, factor| *weight *= factor);
        }
    }

    /// Turns the scores into the weights after dropout, and those weights' gradient into the scores'.
    #[inline(always)]
    fn through_softmax<V: Vector>(
        &self,
        block: &Block,
        scores: &mut Padded,
        gradients: &mut Padded,
        factors: &mut [f32],
    ) {
        for (at, query) in block.queries.clone().enumerate() {
            let (scores, gradients) = (scores.row_mut(at), gradients.row_mut(at));
            let len = self.probabilities::<V>(block, query, scores);
            self.draw(block, query, &mut factors[..len], |place, factor| *place = factor);
            let mut mean = V::zero();
            for at in starts::<V>(len) {
                // What lies past the block's keys was never computed.
                let gradient = V::load(&gradients[at..block.keys.len()]) * V::load(&factors[at..]);
                gradient.store(&mut gradients[at..]);
                mean = V::load(&scores[at..]).mul_add(gradient, mean);
            }
            let mean = V::splat(mean.sum());
            for at in starts::<V>(len) {
                let probability = V::load(&scores[at..]);
                ((V::load(&gradients[at..]) - mean) * probability * V::splat(self.rules.scale))
                    .store(&mut gradients[at..]);
                (probability * V::load(&factors[at..])).store(&mut scores[at..]);
            }
            clear::<V>(gradients, len..block.keys.len());
        }
    }
}

/// Zeroes the vectors that start in a range.
#[inline(always)]
fn clear<V: Vector>(row: &mut [f32], range: Range<usize>) {
    for at in starts::<V>(range.len()) {
        V::zero().store(&mut row[range.start + at..]);
    }
}
