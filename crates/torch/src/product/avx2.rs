//! The product with a sparse left side, for AVX2.
//!
//! The left side is compressed to lists of (value, column). The right side is copied a block at a
//! time into the first-level cache, and each entry of a list adds one scaled row of that block to a
//! row of the result, which stays in registers. Each sum split_range in the order of the columns, so the
//! number of threads does not change it.

use std::arch::x86_64::*;
use std::mem::MaybeUninit;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use crate::memory::Floats;
use crate::shim::for_each_in_parallel;
use crate::writer::initialise_floats;
use epochflow_core::Result;

const LANES: usize = 8;
/// The floats in a cache line.
const LINE: usize = 16;
/// The columns of the result that fit in half of the registers.
const PANEL: usize = 8 * LANES;
/// The rows of the right side in a block: 24 KiB, beside what streams through a cache of 32.
const DEPTH: usize = 96;
/// The rows of the result whose unfinished sums fit in the second-level cache.
const ROWS: usize = 512;
/// With fewer rows, copying the right side costs more than the zeros save.
const FEWEST_ROWS: usize = 16;
/// With a smaller right side, compressing the left costs more than they save.
const SMALLEST_RIGHT: i64 = 128 * 128;
/// The highest fraction of non-zeros at which this is faster than libtorch, where that has AVX2 too.
const DENSEST: f64 = 0.55;
/// How far ahead the rows of the result are fetched. They lie too far apart for the processor to guess.
const ROWS_AHEAD: usize = 4;
const SAMPLED: usize = 1024;

/// Returns `None` if libtorch should compute the product.
pub(super) fn try_product(left: &Tensor, right: &Tensor, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
    let plain = |tensor: &Tensor| {
        tensor.kind() == Kind::Float && tensor.device() == Device::Cpu && !tensor.is_sparse()
    };
    let [rows, depth] = left.size()[..] else { return Ok(None) };
    let [inner, columns] = right.size()[..] else { return Ok(None) };
    let supported = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("popcnt");
    let fits = depth == inner
        && plain(left)
        && plain(right)
        && bias.is_none_or(|bias| plain(bias) && bias.size() == [columns]);
    let large = rows.min(depth) >= FEWEST_ROWS as i64 && depth * columns >= SMALLEST_RIGHT;
    if !(supported && fits && large) {
        return Ok(None);
    }
    let left = Matrix::new(left)?;
    // With AVX-512, libtorch does twice as much in each instruction.
    let densest = if is_x86_feature_detected!("avx512f") { DENSEST / 2.0 } else { DENSEST };
    let padding = (columns as usize).next_multiple_of(PANEL) as f64 / columns as f64;
    if left.density() * padding > densest {
        return Ok(None);
    }
    let right = Matrix::new(right)?;
    let bias = bias.map(|bias| Floats::new(bias.shallow_clone())).transpose()?;
    // SAFETY: the checks above show that the processor has the features, and that `left` has columns.
    let product = unsafe {
        initialise_floats(&[rows, columns], |result| {
            multiply(&left, &right, bias.as_deref(), result);
            Ok(())
        })
    };
    product.map(Some)
}

struct Matrix {
    values: Floats,
    rows: usize,
    columns: usize,
    /// Whether it is stored column by column.
    transposed: bool,
}

impl Matrix {
    fn new(tensor: &Tensor) -> Result<Self> {
        let (rows, columns) = tensor.size2()?;
        let transposed = !tensor.is_contiguous();
        let values = Floats::new(if transposed { tensor.f_tr()? } else { tensor.shallow_clone() })?;
        Ok(Self { values, rows: rows as usize, columns: columns as usize, transposed })
    }

    /// Estimates the fraction of non-zeros, from places that follow no row or column.
    fn density(&self) -> f64 {
        let len = self.values.len() as u128;
        let place = |at: u64| (u128::from(at.wrapping_mul(0x9E37_79B9_7F4A_7C15)) * len) >> 64;
        (0..SAMPLED as u64).filter(|&at| self.values[place(at) as usize] != 0.0).count() as f64
            / SAMPLED as f64
    }

    /// Starts to fetch some stored rows or columns, `slices`, of the block at `row` and `column`.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn prefetch(&self, (row, column): (usize, usize), slices: Range<usize>) {
        let (first, stride, count, len) = match self.transposed {
            false => (row * self.columns + column, self.columns, DEPTH, PANEL),
            true => (column * self.rows + row, self.rows, PANEL, DEPTH),
        };
        for slice in slices.start..slices.end.min(count) {
            for line in 0..len / LINE {
                let place = self.values.as_ptr().wrapping_add(first + slice * stride + line * LINE);
                _mm_prefetch::<_MM_HINT_T1>(place.cast());
            }
        }
    }

    /// Copies a block to the top left of `block`. The rest of its rows becomes zero.
    #[target_feature(enable = "avx2")]
    fn copy<const WIDTH: usize>(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        block: &mut [[f32; WIDTH]],
    ) {
        let block = &mut block[..rows.len()];
        if columns.len() < WIDTH {
            block.as_flattened_mut().fill(0.0);
        }
        if !self.transposed {
            for (row, copy) in rows.zip(block) {
                let row = &self.values[row * self.columns..][columns.clone()];
                match <&[f32; WIDTH]>::try_from(row) {
                    Ok(whole) => *copy = *whole,
                    Err(_) => copy[..row.len()].copy_from_slice(row),
                }
            }
            return;
        }
        let stored = |column: usize| &self.values[(columns.start + column) * self.rows..][rows.clone()];
        let whole_rows = rows.len() / LANES * LANES;
        let whole_columns = columns.len() / LANES * LANES;
        for column in (0..whole_columns).step_by(LANES) {
            let sources: [_; LANES] = std::array::from_fn(|at| stored(column + at));
            for row in (0..whole_rows).step_by(LANES) {
                let mut square = [_mm256_setzero_ps(); LANES];
                (0..LANES).for_each(|at| square[at] = load(&sources[at][row..]));
                for (copy, vector) in block[row..].iter_mut().zip(transpose(square)) {
                    store(&mut copy[column..], vector);
                }
            }
        }
        if (whole_rows, whole_columns) == (rows.len(), columns.len()) {
            return;
        }
        for (row, copy) in block.iter_mut().enumerate() {
            let first = if row < whole_rows { whole_columns } else { 0 };
            (first..columns.len()).for_each(|column| copy[column] = stored(column)[row]);
        }
    }
}

/// The non-zeros of up to [`ROWS`] rows and [`DEPTH`] columns, row by row.
#[derive(Default)]
struct Compressed {
    values: Vec<f32>,
    /// For each value, where the row that it multiplies starts in a block, in floats.
    offsets: Vec<u32>,
    ends: Vec<usize>,
}

/// For each set of lanes, those lanes in rising order.
static LEFT_PACK: [[u32; LANES]; 256] = {
    let mut table = [[0; LANES]; 256];
    let mut at = 0;
    while at < 256 * LANES {
        let set = at / LANES;
        let lane = at % LANES;
        if set >> lane & 1 == 1 {
            table[set][(set & ((1 << lane) - 1)).count_ones() as usize] = lane as u32;
        }
        at += 1;
    }
    table
};

impl Compressed {
    #[target_feature(enable = "avx2,popcnt")]
    fn fill(&mut self, left: &Matrix, rows: Range<usize>, columns: Range<usize>) {
        let room = rows.len() * DEPTH;
        let mut values = Vec::<f32>::with_capacity(room);
        let mut offsets = Vec::<u32>::with_capacity(room);
        let mut ends = Vec::with_capacity(rows.len());
        let mut len = 0;
        let mut block = [[0.0; DEPTH]; 2 * LANES];
        for rows in split_range(rows, block.len()) {
            left.copy(rows.clone(), columns.clone(), &mut block);
            for row in &block[..rows.len()] {
                for column in (0..columns.len()).step_by(LANES) {
                    let vector = load(&row[column..]);
                    let set = _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NEQ_UQ>(vector, _mm256_setzero_ps()));
                    let lanes =
                        _mm256_castps_si256(load(bytemuck::cast_slice(&LEFT_PACK[set as u8 as usize])));
                    let found = _mm256_add_epi32(lanes, _mm256_set1_epi32(column as i32));
                    // SAFETY: each vector has room for 8 entries, and adds at most 8.
                    unsafe {
                        _mm256_storeu_ps(
                            values.as_mut_ptr().add(len),
                            _mm256_permutevar8x32_ps(vector, lanes),
                        );
                        let found = _mm256_slli_epi32::<{ PANEL.ilog2() as i32 }>(found);
                        _mm256_storeu_si256(offsets.as_mut_ptr().add(len).cast(), found);
                    }
                    len += set.count_ones() as usize;
                }
                ends.push(len);
            }
        }
        // SAFETY: the first `len` entries of both have been written.
        unsafe {
            values.set_len(len);
            offsets.set_len(len);
        }
        *self = Self { values, offsets, ends };
    }
}

#[repr(align(64))]
struct Block([[f32; PANEL]; DEPTH]);

type Sums = [__m256; PANEL / LANES];

/// Writes every element of `result`, provided that `left` has a column.
#[target_feature(enable = "avx2,fma,popcnt")]
fn multiply(left: &Matrix, right: &Matrix, bias: Option<&[f32]>, result: &mut [MaybeUninit<f32>]) {
    for (rows, result) in split_range(0..left.rows, ROWS).zip(result.chunks_mut(ROWS * right.columns)) {
        let mut compressed: Vec<_> =
            split_range(0..left.columns, DEPTH).map(|depth| (depth, Compressed::default())).collect();
        for_each_in_parallel(compressed.iter_mut().collect(), |(depth, lists)| {
            lists.fill(left, rows.clone(), depth.clone())
        });

        let mut panels: Vec<_> = split_range(0..right.columns, PANEL)
            .map(|columns| (columns, Vec::with_capacity(rows.len())))
            .collect();
        for row in result.chunks_mut(right.columns) {
            panels.iter_mut().zip(row.chunks_mut(PANEL)).for_each(|((_, rows), part)| rows.push(part));
        }
        for_each_in_parallel(panels, |(columns, rows)| panel(&compressed, right, bias, columns, rows));
    }
}

/// Computes `columns` of the result, whose rows come cut to them.
#[target_feature(enable = "avx2,fma")]
fn panel(
    left: &[(Range<usize>, Compressed)],
    right: &Matrix,
    bias: Option<&[f32]>,
    columns: Range<usize>,
    mut result: Vec<&mut [MaybeUninit<f32>]>,
) {
    let mut padded_bias = [0.0; PANEL];
    if let Some(bias) = bias {
        padded_bias[..columns.len()].copy_from_slice(&bias[columns.clone()]);
    }
    let start: Sums = bytemuck::cast(padded_bias);
    let mut block = Block([[0.0; PANEL]; DEPTH]);
    // These are kept apart from the result, whose rows may lie a power of two apart and evict one another.
    let mut unfinished: Vec<Sums> = Vec::with_capacity(result.len());

    for (pass, (depth, lists)) in left.iter().enumerate() {
        right.copy(depth.clone(), columns.clone(), &mut block.0);
        let next_block = if pass + 1 < left.len() { (depth.end, columns.start) } else { (0, columns.end) };
        let mut first = 0;
        let slices_per_row = DEPTH.div_ceil(result.len());
        for (row, (&end, result)) in lists.ends.iter().zip(&mut result).enumerate() {
            right.prefetch(next_block, row * slices_per_row..(row + 1) * slices_per_row);
            if pass + 1 == left.len() {
                let later = result.as_ptr().wrapping_add(ROWS_AHEAD * right.columns);
                (0..PANEL / LINE)
                    .for_each(|line| _mm_prefetch::<_MM_HINT_T1>(later.wrapping_add(line * LINE).cast()));
            }
            let mut sums = if pass == 0 { start } else { unfinished[row] };
            for (&value, &offset) in lists.values[first..end].iter().zip(&lists.offsets[first..end]) {
                let value = _mm256_set1_ps(value);
                for (at, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: an offset is the start of one of the block's rows.
                    let part = unsafe {
                        _mm256_load_ps(block.0.as_ptr().cast::<f32>().add(offset as usize + at * LANES))
                    };
                    *sum = _mm256_fmadd_ps(value, part, *sum);
                }
            }
            first = end;
            if pass + 1 == left.len() {
                write_sums(result, sums);
            } else if pass == 0 {
                unfinished.push(sums);
            } else {
                unfinished[row] = sums;
            }
        }
    }
}

/// Writes as many of the sums as `row` has room for.
#[inline]
#[target_feature(enable = "avx2")]
fn write_sums(row: &mut [MaybeUninit<f32>], sums: Sums) {
    let mut padded = [MaybeUninit::uninit(); PANEL];
    let is_whole = row.len() == PANEL;
    let target = if is_whole { &mut *row } else { &mut padded[..] };
    for (at, sum) in sums.into_iter().enumerate() {
        // SAFETY: the target has `PANEL` floats, as the sums do.
        unsafe { _mm256_storeu_ps(target.as_mut_ptr().add(at * LANES).cast(), sum) };
    }
    if !is_whole {
        row.copy_from_slice(&padded[..row.len()]);
    }
}

/// Splits a range into consecutive ranges of at most `len`.
fn split_range(all: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(len).map(move |start| start..all.end.min(start + len))
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(floats: &[f32]) -> __m256 {
    bytemuck::cast(*floats.first_chunk::<LANES>().expect("a whole vector"))
}

#[inline]
#[target_feature(enable = "avx2")]
fn store(floats: &mut [f32], vector: __m256) {
    *floats.first_chunk_mut::<LANES>().expect("a whole vector") = bytemuck::cast(vector);
}

/// Pairs the halves of rows `i` and `i + 4`, and then transposes each 4 × 4 by interleaving twice.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose(rows: [__m256; LANES]) -> [__m256; LANES] {
    let mut result = rows;
    for half in 0..2 {
        let mut quarter = [_mm256_setzero_ps(); 4];
        for at in 0..4 {
            quarter[at] = match half {
                0 => _mm256_permute2f128_ps::<0x20>(rows[at], rows[at + 4]),
                _ => _mm256_permute2f128_ps::<0x31>(rows[at], rows[at + 4]),
            };
        }
        for _ in 0..2 {
            let [a, b, c, d] = quarter;
            quarter = [
                _mm256_unpacklo_ps(a, c),
                _mm256_unpackhi_ps(a, c),
                _mm256_unpacklo_ps(b, d),
                _mm256_unpackhi_ps(b, d),
            ];
        }
        result[4 * half..][..4].copy_from_slice(&quarter);
    }
    result
}
