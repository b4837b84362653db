//! The dense product, in blocks that fit the caches.
//!
//! A block of the left side stays in the second-level cache while the right side passes by, a panel at a time. Each
//! panel is fetched while the one before it is multiplied.

use std::ops::Range;

use super::copy::copy_rows;
use super::cpu::Cpu;
use super::prefetch::{Lines, Prefetcher};
use super::rows::{split_evenly, split_range};
use super::tile::{self, Output, Panels, Terms, packed_width, panel_width};
use crate::matrix::{Matrix, Write};
use crate::memory::FloatsMut;
use epochflow_core::Result;

/// The terms that are added in registers before the result is touched.
pub(super) const DEPTH: usize = 256;
/// The rows of a transposed left side that are packed together: whole tiles, and an odd number of cache lines.
const STRIP: usize = 48;

pub(super) fn multiply(
    cpu: Cpu,
    left: Matrix,
    right: Matrix,
    result: &mut [f32],
    write: Write,
    next: Lines,
) -> Result<()> {
    let [depth, columns] = right.shape;
    let width = packed_width(cpu, columns);
    // A narrow panel can be deeper, and longer rows of the left side then stream from memory.
    let all_terms: Vec<_> = split_evenly(0..depth, DEPTH * (panel_width(cpu) / width), 16).collect();
    let block_depth = all_terms[0].len();
    let blocks: Vec<_> = split_evenly(0..left.rows(), cpu.cached_floats() / block_depth, STRIP)
        .flat_map(|rows| all_terms.iter().map(move |terms| (rows.clone(), terms.clone())))
        .collect();
    let panel_at =
        |terms: &Range<usize>, first: usize| right.block(terms.clone(), first..columns.min(first + width));
    let mut packed = FloatsMut::scratch(block_depth * width)?;
    let mut prefetcher = Prefetcher { later: [Lines::default(), next], ..Prefetcher::default() };
    for (at, (rows, terms)) in blocks.iter().enumerate() {
        let next_block = blocks.get(at + 1);
        let block = LeftBlock::new(cpu, left.block(rows.clone(), terms.clone()), width, columns)?;
        if let Some((rows, terms)) = next_block {
            prefetcher.later[0] = Lines::of(left.block(rows.clone(), terms.clone()));
        }
        for panel in split_range(0..columns, width) {
            copy_rows(cpu, panel_at(terms, panel.start), &mut packed, |row| row * width);
            let next_panel = match panel.end < columns {
                true => Some(panel_at(terms, panel.end)),
                false => next_block.map(|(_, terms)| panel_at(terms, 0)),
            };
            prefetcher.soon = next_panel.map(Lines::of).unwrap_or_default();
            let output = Output {
                values: &mut result[rows.start * columns + panel.start..],
                write: if terms.start == 0 { write.for_columns(panel.start) } else { Write::Add },
                is_cached: false,
            };
            let right = Panels { values: &packed, columns: panel.len(), stride: 0 };
            block.multiply(0..rows.len(), right, output, &mut prefetcher);
        }
    }
    Ok(())
}

/// A block of a product's left side, ready to be multiplied by panels.
pub(super) struct LeftBlock<'a> {
    cpu: Cpu,
    matrix: Matrix<'a>,
    /// A copy of a transposed block, whose terms would evict one another where they lie.
    strips: Option<FloatsMut>,
    rows: Vec<[usize; 2]>,
    terms: Terms,
}

impl<'a> LeftBlock<'a> {
    /// The rows of a panel will start `width` apart, and those of the output `stride`.
    pub(super) fn new(cpu: Cpu, matrix: Matrix<'a>, width: usize, stride: usize) -> Result<Self> {
        let [height, depth] = matrix.shape;
        if matrix.strides[1] <= STRIP {
            let rows = tile::strided(height, [matrix.strides[0], stride]);
            let terms = Terms::strided(depth, [matrix.strides[1], width]);
            return Ok(Self { cpu, matrix, strips: None, rows, terms });
        }
        let mut strips = FloatsMut::scratch(height.next_multiple_of(STRIP) * depth)?;
        for (rows, strip) in split_range(0..height, STRIP).zip(strips.chunks_mut(STRIP * depth)) {
            copy_rows(cpu, matrix.block(rows, 0..depth).transposed(), strip, |term| term * STRIP);
        }
        let rows = (0..height).map(|row| [row / STRIP * STRIP * depth + row % STRIP, row * stride]).collect();
        Ok(Self { cpu, matrix, strips: Some(strips), rows, terms: Terms::strided(depth, [STRIP, width]) })
    }

    /// Has the output's rows start over after every `height`, for a caller who multiplies so many at a time.
    pub(super) fn with_output_height(mut self, height: usize) -> Self {
        for row in height..self.rows.len() {
            self.rows[row][1] = self.rows[row - height][1];
        }
        self
    }

    pub(super) fn multiply(
        &self,
        rows: Range<usize>,
        right: Panels,
        output: Output,
        prefetcher: &mut Prefetcher,
    ) {
        let values = self.strips.as_deref().unwrap_or(self.matrix.values);
        tile::multiply(self.cpu, values, &self.rows[rows], &self.terms, right, output, prefetcher);
    }
}
