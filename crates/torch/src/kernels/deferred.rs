//! A linear layer's weight gradient, kept as its two factors.
//!
//! For a small micro-batch those are smaller than their product. So the products of several micro-batches can be made
//! and added a block at a time, in the cache, and only their sum goes to memory.

use std::cell::RefCell;
use std::collections::HashMap;
use std::marker::PhantomData;

use tch::Tensor;

use super::cpu::Cpu;
use super::dense::DEPTH;
use super::product_sum::ProductSum;
use crate::memory::Floats;
use crate::shim::identity;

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
    let sum = ProductSum::new(cpu, gradient, input, shape);
    DEFERRED.with_borrow_mut(|all| all.insert(parameter, Some(sum)));
}
