//! A linear layer's weight gradient, kept as its two factors.
//!
//! For a small micro-batch those are smaller than their product. So the products of several micro-batches can be made
//! and added a block at a time, in the cache, and only their sum goes to memory.

use std::cell::RefCell;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::ops::Range;

use tch::Tensor;

use super::cpu::Cpu;
use super::product::{DEPTH, own_product};
use super::rows::split_range;
use crate::matrix::{Matrix, Write};
use crate::memory::{Floats, FloatsMut};
use crate::shim::{identity, try_for_each_in_parallel};
use epochflow_core::Result;

thread_local! {
    /// Each parameter that may be deferred, by its identity, with the product of its first use.
    static DEFERRED: RefCell<HashMap<usize, Option<ProductSum>>> = RefCell::default();
}

/// While it lives, this thread's backward passes may leave a part of these parameters' gradients with it, and not
/// with autograd.
pub struct DeferredGradients(PhantomData<*const ()>);

impl DeferredGradients {
    pub fn new(parameters: &[&Tensor]) -> Self {
        DEFERRED.set(parameters.iter().map(|parameter| (identity(parameter), None)).collect());
        Self(PhantomData)
    }

    pub fn take(&self, parameter: &Tensor) -> Option<ProductSum> {
        DEFERRED.with_borrow_mut(|all| all.remove(&identity(parameter)))?
    }
}

impl Drop for DeferredGradients {
    fn drop(&mut self) {
        DEFERRED.take();
    }
}

pub(super) fn is_wanted(parameter: usize, [rows, outputs, inputs]: [usize; 3]) -> bool {
    rows <= DEPTH
        && rows * (outputs + inputs) <= outputs * inputs
        && DEFERRED.with_borrow(|all| matches!(all.get(&parameter), Some(None)))
}

pub(super) fn defer(parameter: usize, cpu: Cpu, gradient: Floats, input: Floats, shape: [usize; 2]) {
    let sum = ProductSum {
        cpu,
        shape,
        held: gradient.len() + input.len(),
        tree: Tree::Product { gradient, input },
    };
    DEFERRED.with_borrow_mut(|all| all.insert(parameter, Some(sum)));
}

/// Products and their sums, yet to be computed. The result has the bits of computing each product by itself and adding
/// those in the same order.
pub struct ProductSum {
    cpu: Cpu,
    shape: [usize; 2],
    /// The floats in all factors.
    held: usize,
    tree: Tree,
}

enum Tree {
    Product { gradient: Floats, input: Floats },
    Sum(Box<[Tree; 2]>),
}

impl ProductSum {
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
        let height = (self.cpu.cached_floats() / inputs).max(1).next_multiple_of(48);
        let blocks = split_range(0..outputs, height).zip(result.chunks_mut(height * inputs));
        try_for_each_in_parallel(blocks.collect(), |(rows, block)| {
            self.write(&self.tree, &rows, block, Write::Set)
        })?;
        Ok(result.into_tensor())
    }

    fn write(&self, tree: &Tree, rows: &Range<usize>, block: &mut [f32], write: Write) -> Result<()> {
        match (tree, write) {
            (Tree::Product { gradient, input }, _) => {
                let input = Matrix::new(input, self.shape[1]);
                let gradient = Matrix::new(gradient, self.shape[0]).transposed();
                own_product(self.cpu, gradient.block(rows.clone(), 0..input.rows()), input, block, write)
            }
            (Tree::Sum(halves), Write::Set) => {
                self.write(&halves[0], rows, block, Write::Set)?;
                self.write(&halves[1], rows, block, Write::Add)
            }
            (Tree::Sum(_), _) => {
                let mut sum = FloatsMut::scratch(block.len())?;
                self.write(tree, rows, &mut sum, Write::Set)?;
                crate::host::vectorised(
                    #[inline(always)]
                    || block.iter_mut().zip(&*sum).for_each(|(total, sum)| *total += sum),
                );
                Ok(())
            }
        }
    }
}
