//! A tree of products and sums, computed a block at a time so that only the total goes to memory.

use std::ops::Range;

use tch::Tensor;

use super::copy::copy_rows;
use super::cpu::Cpu;
use super::dense::LeftBlock;
use super::prefetch::{Lines, Prefetcher};
use super::rows::split_range;
use super::sparse::{self, Compressed};
use super::tile::{Output, Panels, panel_width};
use crate::host::vectorised;
use crate::matrix::{Matrix, Write};
use crate::memory::{Floats, FloatsMut};
use crate::shim::try_for_each_in_parallel;
use epochflow_core::Result;

/// The rows of a block whose partial sums fit the first-level cache.
const DENSE_ROWS: usize = 24;

/// Products and their sums, yet to be computed. The result has the bits of computing each product by itself and adding
/// those in the same order.
pub struct ProductSum {
    cpu: Cpu,
    shape: [usize; 2],
    /// The floats in all factors.
    held: usize,
    /// Each leaf has an output's gradient and an input.
    tree: Tree<[Floats; 2]>,
}

enum Tree<T> {
    Leaf(T),
    Sum(Box<[Tree<T>; 2]>),
}

impl<T> Tree<T> {
    fn try_map<'a, U>(&'a self, convert: &impl Fn(&'a T) -> Result<U>) -> Result<Tree<U>> {
        Ok(match self {
            Self::Leaf(leaf) => Tree::Leaf(convert(leaf)?),
            Self::Sum(halves) => {
                Tree::Sum(Box::new([halves[0].try_map(convert)?, halves[1].try_map(convert)?]))
            }
        })
    }

    fn any(&self, holds: &impl Fn(&T) -> bool) -> bool {
        match self {
            Self::Leaf(leaf) => holds(leaf),
            Self::Sum(halves) => halves.iter().any(|half| half.any(holds)),
        }
    }

    fn depth(&self) -> usize {
        match self {
            Self::Leaf(_) => 0,
            Self::Sum(halves) => 1 + halves[0].depth().max(halves[1].depth()),
        }
    }
}

impl ProductSum {
    /// Stands for `gradientᵀ · input`, which has at most [`DEPTH`](super::dense::DEPTH) terms.
    pub(super) fn new(cpu: Cpu, gradient: Floats, input: Floats, shape: [usize; 2]) -> Self {
        Self { cpu, shape, held: gradient.len() + input.len(), tree: Tree::Leaf([gradient, input]) }
    }

    pub fn plus(self, other: Self) -> Self {
        assert_eq!(self.shape, other.shape);
        Self { held: self.held + other.held, tree: Tree::Sum(Box::new([self.tree, other.tree])), ..self }
    }

    /// Whether the factors take more memory than the sum would.
    pub fn is_large(&self) -> bool {
        self.held > 2 * self.shape[0] * self.shape[1]
    }

    pub fn compute(&self) -> Result<Tensor> {
        let [outputs, inputs] = self.shape;
        let mut result = FloatsMut::empty(&[outputs as i64, inputs as i64])?;
        let parts = split_range(0..outputs, sparse::ROWS).zip(result.chunks_mut(sparse::ROWS * inputs));
        try_for_each_in_parallel(parts.collect(), |(rows, result)| self.compute_rows(rows, result))?;
        Ok(result.into_tensor())
    }

    fn compute_rows(&self, rows: Range<usize>, result: &mut [f32]) -> Result<()> {
        let Self { cpu, shape: [outputs, inputs], .. } = *self;
        let [_, width] = sparse::block_shape(cpu);
        let factors = self.tree.try_map(&|[gradient, input]| {
            let right = Matrix::new(input, inputs);
            Ok([Matrix::new(gradient, outputs).transposed().block(rows.clone(), 0..right.rows()), right])
        })?;
        // A sparse product copies the right side for each block, which only tall blocks pay for.
        let has_sparse = factors.any(&|&[left, right]| sparse::pays(cpu, left, right));
        let height = if has_sparse { rows.len() } else { DENSE_ROWS };
        let mut products =
            factors.try_map(&|&[left, right]| Product::new(cpu, left, right, [height, width]))?;

        let mut scratch = FloatsMut::scratch((products.depth() + 1) * height * width)?;
        for columns in split_range(0..inputs, width) {
            for rows in split_range(0..rows.len(), height) {
                let mut prefetcher = Prefetcher::default();
                prefetcher.later[0] =
                    Lines::of(Matrix::new(result, inputs).block(rows.clone(), columns.clone()));
                let (total, spare) = scratch.split_at_mut(rows.len() * width);
                let mut block =
                    Block { cpu, rows: rows.clone(), columns: columns.clone(), width, prefetcher };
                block.write(&mut products, total, Write::Set, spare)?;
                let total = Matrix::new(total, width).block(0..rows.len(), 0..columns.len());
                copy_rows(cpu, total, result, |row| (rows.start + row) * inputs + columns.start);
            }
        }
        Ok(())
    }
}

/// Two factors, the left one prepared for its kernel.
enum Product<'a> {
    Sparse { left: Compressed, right: Matrix<'a> },
    Dense { left: LeftBlock<'a>, right: Matrix<'a>, panels: FloatsMut },
}

impl<'a> Product<'a> {
    fn new(cpu: Cpu, left: Matrix<'a>, right: Matrix<'a>, [height, width]: [usize; 2]) -> Result<Self> {
        if sparse::pays(cpu, left, right) {
            return Ok(Self::Sparse { left: Compressed::new(cpu, left)?, right });
        }
        let left = LeftBlock::new(cpu, left, panel_width(cpu), width)?.with_output_height(height);
        Ok(Self::Dense { left, right, panels: FloatsMut::scratch(right.rows() * width)? })
    }
}

/// A block of the result, whose partial sums have rows of `width` floats.
struct Block {
    cpu: Cpu,
    rows: Range<usize>,
    columns: Range<usize>,
    width: usize,
    prefetcher: Prefetcher,
}

impl Block {
    /// `spare` has room for as many partial sums as the tree is deep.
    fn write(
        &mut self,
        tree: &mut Tree<Product>,
        total: &mut [f32],
        write: Write,
        spare: &mut [f32],
    ) -> Result<()> {
        match (tree, write) {
            (Tree::Leaf(product), _) => self.multiply(product, total, write),
            (Tree::Sum(halves), Write::Set) => {
                self.write(&mut halves[0], total, Write::Set, spare)?;
                self.write(&mut halves[1], total, Write::Add, spare)
            }
            (tree, _) => {
                let (sum, spare) = spare.split_at_mut(total.len());
                self.write(tree, sum, Write::Set, spare)?;
                vectorised(
                    #[inline(always)]
                    || total.iter_mut().zip(&*sum).for_each(|(total, sum)| *total += sum),
                );
                Ok(())
            }
        }
    }

    fn multiply(&mut self, product: &mut Product, total: &mut [f32], write: Write) -> Result<()> {
        let columns = self.columns.clone();
        match product {
            Product::Sparse { left, right } => {
                let mut rows: Vec<_> = total.chunks_mut(self.width).collect();
                left.multiply(*right, columns, &mut rows, write, &mut self.prefetcher)
            }
            Product::Dense { left, right, panels } => {
                let width = panel_width(self.cpu);
                let stride = right.rows() * width;
                // The blocks below the first have the same panels.
                if self.rows.start == 0 {
                    for (columns, panel) in split_range(columns.clone(), width).zip(panels.chunks_mut(stride))
                    {
                        copy_rows(self.cpu, right.block(0..right.rows(), columns), panel, |row| row * width);
                    }
                }
                let right = Panels { values: panels, columns: columns.len(), stride };
                let output = Output { values: total, write, is_cached: true };
                left.multiply(self.rows.clone(), right, output, &mut self.prefetcher);
                Ok(())
            }
        }
    }
}
