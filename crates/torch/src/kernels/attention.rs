//! Scaled dot-product attention with keyed dropout, a block of queries at a time.
//!
//! A block is scored only against the range of keys that it can see. The backward pass computes its weights again, so
//! memory follows the length and not its square.

use std::ops::Range;
use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::copy::copy_rows;
use super::cpu::{Cpu, dispatch};
use super::dropout::{Rate, dropout};
use super::function::attach;
use super::prefetch::{Lines, Prefetcher};
use super::rows::split_range;
use super::softmax::softmax;
use super::tile::{Output, multiply_unpacked};
use super::vector::{Vector, starts};
use crate::autograd::Saved;
use crate::matrix::{Matrix, Write};
use crate::memory::{Floats, FloatsMut, bytes_of};
use crate::shim::try_for_each_in_parallel;
use epochflow_core::Result;
use epochflow_core::order::{Key, skip_draws};

/// The queries in a block.
const BLOCK: usize = 32;
/// A result of `[rows, heads, length, width]` has its heads side by side in memory, as the next layer wants them.
const LAYOUT: [i64; 4] = [0, 2, 1, 3];

pub struct AttentionOptions {
    /// Which keys each query may see: `Bool`, in a shape that broadcasts to `[rows, heads, queries, keys]`.
    pub visible: Option<Tensor>,
    pub is_causal: bool,
    /// The factor of the scores, by default one over the root of the width.
    pub scale: Option<f64>,
    /// The probability, and a key for each row. With a head and a query, that gives the generator of their weights.
    pub dropout: Option<(f64, Arc<[Key]>)>,
}

impl AttentionOptions {
    fn scale(&self, query: &Tensor) -> f64 {
        self.scale.unwrap_or_else(|| query.size().last().map_or(1.0, |&width| (width as f64).sqrt().recip()))
    }
}

/// libtorch's fused kernels draw their own masks, so with dropout this spells the operators out.
fn reference([query, key, value]: [&Tensor; 3], options: &AttentionOptions) -> Result<Tensor> {
    let ((_, heads, queries, _), (_, key_heads, keys, _)) = (query.size4()?, key.size4()?);
    let drops = options.dropout.as_ref().filter(|_| query.numel() > 0 && keys > 0);
    let mut visible = options.visible.as_ref().map(Tensor::shallow_clone);
    if options.is_causal && (drops.is_some() || visible.is_some()) {
        let earlier = Tensor::f_ones([queries, keys], (Kind::Bool, query.device()))?.f_tril(0)?;
        visible =
            Some(visible.map_or(Ok(earlier.shallow_clone()), |visible| visible.f_logical_and(&earlier))?);
    }
    let Some((probability, rows)) = drops else {
        let is_causal = options.is_causal && visible.is_none();
        let is_grouped = key_heads < heads;
        return Ok(Tensor::f_scaled_dot_product_attention(
            query,
            key,
            value,
            visible,
            0.0,
            is_causal,
            options.scale,
            is_grouped,
        )?);
    };

    let grouped = |tensor: &Tensor| match heads / key_heads {
        1 => Ok(tensor.shallow_clone()),
        group => tensor.f_repeat_interleave_self_int(group, 1, heads),
    };
    let mut scores = query.f_mul_scalar(options.scale(query))?.f_matmul(&grouped(key)?.f_transpose(2, 3)?)?;
    if let Some(visible) = visible {
        scores = scores.f_masked_fill_(&visible.f_logical_not()?, f64::NEG_INFINITY)?;
    }
    // Only a mask can hide all keys from a query, whose weights must then be zero.
    let weights = match options.visible {
        Some(_) => scores.f_internal_safe_softmax(3, Kind::Float)?,
        None => scores.f_softmax(3, Kind::Float)?,
    };
    let of_heads = rows.iter().flat_map(|row| (0..heads as u64).map(|head| row.with(head)));
    let rngs = of_heads.flat_map(|head| (0..queries as u64).map(move |query| head.with(query).rng()));
    Ok(dropout(&weights, *probability, rngs.collect())?
        .f_to_kind(value.f_kind()?)?
        .f_matmul(&grouped(value)?)?)
}

/// PyTorch's `scaled_dot_product_attention`, of `[rows, heads, length, width]`. Keys and values may have fewer heads.
pub fn attention(inputs: [&Tensor; 3], options: AttentionOptions) -> Result<Tensor> {
    let shape = Cpu::taking(inputs).and_then(|cpu| Shape::new(cpu, inputs, &options));
    let Some(shape) = shape else { return reference(inputs, &options) };
    let saved = [Saved::new(inputs[0])?, Saved::new(inputs[1])?, Saved::new(inputs[2])?];
    let rules = Rules {
        visible: options.visible.as_ref().map(Visible::new).transpose()?,
        is_causal: options.is_causal,
        scale: options.scale(inputs[0]) as f32,
        dropout: options.dropout.clone().map(|(probability, keys)| (Rate::new(probability), keys)),
    };

    let operands = Heads::all(&saved)?;
    let mut output = shape.empty(shape.heads, shape.queries, shape.value_width)?;
    let len = output.len() / shape.rows;
    try_for_each_in_parallel(output.chunks_mut(len).enumerate().collect(), |(row, output)| {
        Row { shape, rules: &rules, operands: &operands, row }.forward(output)
    })?;
    attach(
        output.into_tensor(),
        inputs.map(Some),
        move |inputs| reference([&inputs[0], &inputs[1], &inputs[2]], &options),
        move |gradient, _| {
            let (operands, gradient) = (Heads::all(&saved)?, Heads::new(gradient)?);
            let mut results = [
                shape.empty(shape.heads, shape.queries, shape.width)?,
                shape.empty(shape.key_heads, shape.keys, shape.width)?,
                shape.empty(shape.key_heads, shape.keys, shape.value_width)?,
            ];
            let [query, key, value] = results.each_mut().map(|result| {
                let len = result.len() / shape.rows;
                result.chunks_mut(len)
            });
            try_for_each_in_parallel(
                query.zip(key).zip(value).enumerate().collect(),
                |(row, ((query, key), value))| {
                    Row { shape, rules: &rules, operands: &operands, row }
                        .backward(&gradient, [query, key, value])
                },
            )?;
            Ok(results.map(|result| Some(result.into_tensor())))
        },
    )
}

#[derive(Clone, Copy)]
struct Shape {
    cpu: Cpu,
    rows: usize,
    heads: usize,
    key_heads: usize,
    queries: usize,
    keys: usize,
    width: usize,
    value_width: usize,
}

impl Shape {
    /// Returns `None` for what the kernel does not take. It gives each thread whole rows, so it needs enough of those.
    fn new(cpu: Cpu, inputs: [&Tensor; 3], options: &AttentionOptions) -> Option<Self> {
        let sizes =
            |tensor: &Tensor| Some(<[i64; 4]>::try_from(tensor.size()).ok()?.map(|size| size as usize));
        let [rows, heads, queries, width] = sizes(inputs[0])?;
        let [_, key_heads, keys, value_width] = sizes(inputs[2])?;
        let broadcasts = |mask: &Tensor| {
            let leading = |[mask @ .., last]: [usize; 4]| {
                last == keys
                    && mask
                        .into_iter()
                        .zip([rows, heads, queries])
                        .all(|(size, full)| size == 1 || size == full)
            };
            mask.kind() == Kind::Bool && mask.device() == Device::Cpu && sizes(mask).is_some_and(leading)
        };
        let fits = sizes(inputs[1])? == [rows, key_heads, keys, width]
            && sizes(inputs[2])?[0] == rows
            && heads.is_multiple_of(key_heads)
            && options.visible.as_ref().is_none_or(broadcasts)
            && options.scale(inputs[0]) > 0.0
            && rows >= tch::get_num_threads() as usize;
        fits.then_some(Self { cpu, rows, heads, key_heads, queries, keys, width, value_width })
    }

    fn empty(self, heads: usize, length: usize, width: usize) -> Result<FloatsMut> {
        FloatsMut::permuted(&[self.rows, heads, length, width].map(|size| size as i64), &LAYOUT)
    }
}

/// A tensor of `[rows, heads, length, width]`, read where it lies.
struct Heads {
    values: Floats,
    strides: Vec<usize>,
    shape: [usize; 2],
}

impl Heads {
    fn new(tensor: &Tensor) -> Result<Self> {
        let (_, _, length, width) = tensor.size4()?;
        let (values, strides) = Floats::strided(tensor)?;
        Ok(Self { values, strides, shape: [length as usize, width as usize] })
    }

    fn all([query, key, value]: &[Saved; 3]) -> Result<[Self; 3]> {
        Ok([Self::new(query.get()?)?, Self::new(key.get()?)?, Self::new(value.get()?)?])
    }

    fn get(&self, row: usize, head: usize) -> Matrix<'_> {
        let values = &self.values[row * self.strides[0] + head * self.strides[1]..];
        Matrix { values, shape: self.shape, strides: [self.strides[2], self.strides[3]] }
    }
}

/// A mask, with a stride of 0 where it is broadcast.
struct Visible {
    flags: Vec<u8>,
    strides: [usize; 3],
    keys: usize,
}

impl Visible {
    fn new(mask: &Tensor) -> Result<Self> {
        let mut mask = mask.shallow_clone();
        for (dimension, _) in (0..3).zip(mask.stride()).filter(|(_, stride)| *stride == 0) {
            mask = mask.f_narrow(dimension, 0, 1)?;
        }
        let shape = mask.size();
        let stride =
            |at: usize| if shape[at] == 1 { 0 } else { shape[at + 1..].iter().product::<i64>() as usize };
        Ok(Self { flags: bytes_of(&mask)?, strides: [0, 1, 2].map(stride), keys: shape[3] as usize })
    }

    #[inline(always)]
    fn get(&self, row: usize, head: usize, query: usize) -> &[u8] {
        &self.flags[row * self.strides[0] + head * self.strides[1] + query * self.strides[2]..][..self.keys]
    }
}

struct Rules {
    visible: Option<Visible>,
    is_causal: bool,
    scale: f32,
    dropout: Option<(Rate, Arc<[Key]>)>,
}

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
struct Row<'a> {
    shape: Shape,
    rules: &'a Rules,
    operands: &'a [Heads; 3],
    row: usize,
}

impl Row<'_> {
    fn forward(&self, output: &mut [f32]) -> Result<()> {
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

    fn backward(&self, gradient: &Heads, [d_query, d_key, d_value]: [&mut [f32]; 3]) -> Result<()> {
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
