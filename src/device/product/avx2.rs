//! The product with a sparse left side, for AVX2.
//!
//! The left side is compressed to lists of (value, column). The right side is copied a block at a
//! time into the first-level cache, and each entry of a list adds one scaled row of that block to a
//! row of the result, which stays in registers. Each sum runs in the order of the columns, so the
//! number of threads does not change it.

use std::arch::x86_64::*;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use crate::Result;
use crate::device::{Floats, fill_floats, for_each_in_parallel};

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
/// The highest share of non-zeros at which this is faster than libtorch, where that has AVX2 too.
const DENSEST: f64 = 0.55;
/// How far ahead the rows of the result are fetched. They lie too far apart for the processor to guess.
const ROWS_AHEAD: usize = 4;
const SAMPLED: usize = 1024;

/// `None` if libtorch should do it.
pub(super) fn try_product(left: &Tensor, right: &Tensor, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
    let plain = |tensor: &Tensor| {
        tensor.kind() == Kind::Float && tensor.device() == Device::Cpu && !tensor.is_sparse()
    };
    let (&[rows, depth], &[inner, columns]) = (&left.size()[..], &right.size()[..]) else { return Ok(None) };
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
    let (right, bias) =
        (Matrix::new(right)?, bias.map(|bias| Floats::new(bias.shallow_clone())).transpose()?);
    let product = fill_floats(&[rows, columns], |result| {
        // SAFETY: the processor has the features, as checked above.
        unsafe { multiply(&left, &right, bias.as_deref(), result) };
        Ok(())
    });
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

    /// The share of non-zeros, estimated at places that follow no row or column.
    fn density(&self) -> f64 {
        let len = self.values.len() as u128;
        let place = |at: u64| (u128::from(at.wrapping_mul(0x9E37_79B9_7F4A_7C15)) * len) >> 64;
        (0..SAMPLED as u64).filter(|&at| self.values[place(at) as usize] != 0.0).count() as f64
            / SAMPLED as f64
    }

    /// Starts to fetch `runs` of the stored runs of the block at `row` and `column`, if it has them.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn prefetch(&self, (row, column): (usize, usize), runs: Range<usize>) {
        let (first, stride, count, len) = match self.transposed {
            false => (row * self.columns + column, self.columns, DEPTH, PANEL),
            true => (column * self.rows + row, self.rows, PANEL, DEPTH),
        };
        for run in runs.start..runs.end.min(count) {
            for line in 0..len / LINE {
                let place = self.values.as_ptr().wrapping_add(first + run * stride + line * LINE);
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
        let (whole_rows, whole_columns) = (rows.len() / LANES * LANES, columns.len() / LANES * LANES);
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
    let (mut table, mut at) = ([[0; LANES]; 256], 0);
    while at < 256 * LANES {
        let (set, lane) = (at / LANES, at % LANES);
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
        let (mut values, mut offsets) = (Vec::<f32>::with_capacity(room), Vec::<u32>::with_capacity(room));
        let (mut ends, mut len) = (Vec::with_capacity(rows.len()), 0);
        let mut block = [[0.0; DEPTH]; 2 * LANES];
        for rows in runs(rows, block.len()) {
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

#[target_feature(enable = "avx2,fma,popcnt")]
fn multiply(left: &Matrix, right: &Matrix, bias: Option<&[f32]>, result: &mut [f32]) {
    for (rows, result) in runs(0..left.rows, ROWS).zip(result.chunks_mut(ROWS * right.columns)) {
        let mut compressed: Vec<_> =
            runs(0..left.columns, DEPTH).map(|depth| (depth, Compressed::default())).collect();
        for_each_in_parallel(compressed.iter_mut().collect(), |(depth, lists)| {
            lists.fill(left, rows.clone(), depth.clone())
        });

        let mut panels: Vec<_> =
            runs(0..right.columns, PANEL).map(|columns| (columns, Vec::with_capacity(rows.len()))).collect();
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
    mut result: Vec<&mut [f32]>,
) {
    let mut padded = [0.0; PANEL];
    if let Some(bias) = bias {
        padded[..columns.len()].copy_from_slice(&bias[columns.clone()]);
    }
    let start: Sums = bytemuck::cast(padded);
    let mut block = Block([[0.0; PANEL]; DEPTH]);
    // Kept apart from the result, whose rows may lie a power of two apart and evict one another.
    let mut unfinished: Vec<Sums> = Vec::with_capacity(result.len());

    for (pass, (depth, lists)) in left.iter().enumerate() {
        right.copy(depth.clone(), columns.clone(), &mut block.0);
        let next_block = if pass + 1 < left.len() { (depth.end, columns.start) } else { (0, columns.end) };
        let (mut first, runs_per_row) = (0, DEPTH.div_ceil(result.len()));
        for (row, (&end, result)) in lists.ends.iter().zip(&mut result).enumerate() {
            right.prefetch(next_block, row * runs_per_row..(row + 1) * runs_per_row);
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
                let is_whole = result.len() == PANEL;
                let target = if is_whole { &mut **result } else { &mut padded[..] };
                (0..PANEL / LANES).for_each(|at| store(&mut target[at * LANES..], sums[at]));
                if !is_whole {
                    result.copy_from_slice(&padded[..columns.len()]);
                }
            } else if pass == 0 {
                unfinished.push(sums);
            } else {
                unfinished[row] = sums;
            }
        }
    }
}

fn runs(all: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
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
