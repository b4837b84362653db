//! Where a model's parameters and buffers are declared.

use std::borrow::Borrow;
use std::cell::RefCell;
use std::fmt::Display;
use std::ops::Div;
use std::sync::Arc;

use tch::{Device, Tensor, nn};

use super::embedding::Table;
use super::{Init, Meter};
use crate::data::Fitted;
use crate::metrics::Metric;
use crate::order::Key;

/// Whose defaults the layers take.
///
/// | | `PyTorch` | `Keras` |
/// |---|---|---|
/// | [`Dense`](super::Dense) weight, bias | uniform in ±1/√inputs | Glorot uniform, zero |
/// | [`BatchNorm`](super::BatchNorm) momentum, epsilon | 0.1, 1e-5 | 0.01, 1e-3 |
/// | running variance | unbiased | biased; unbiased for images |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Convention {
    /// As in `torch.nn`.
    #[default]
    PyTorch,
    /// As in `keras.layers`.
    Keras,
}

/// A place in a model's tree of names. `vars / "encoder" / 0` is the place `encoder.0`.
///
/// It can stand wherever a `tch::nn` layer takes a path.
#[derive(Clone, Debug)]
pub struct Vars<'a> {
    path: nn::Path<'a>,

    key: Key,
    pub(super) convention: Convention,
    declared: &'a RefCell<Declared>,
    fitted: &'a Arc<Fitted>,
}

/// What a model declares besides its tensors.
#[derive(Debug, Default)]
pub(super) struct Declared {
    pub(super) meters: Vec<Meter>,
    /// A second name of a tensor, and its first.
    pub(super) aliases: Vec<(String, String)>,
    pub(super) tables: Vec<Arc<Table>>,
}

impl<'a> Vars<'a> {
    pub(super) fn new(
        store: &'a nn::VarStore,
        key: Key,
        declared: &'a RefCell<Declared>,
        fitted: &'a Arc<Fitted>,
    ) -> Self {
        Self { path: store.root(), key, convention: Convention::default(), declared, fitted }
    }

    /// The same place, with other defaults for the layers in and below it.
    pub fn with_convention(&self, convention: Convention) -> Self {
        Self { convention, ..self.clone() }
    }

    /// Declares a parameter. Its initial value depends only on the seed, its full name and shape.
    pub fn parameter(&self, name: &str, shape: &[i64], init: Init) -> Tensor {
        let tensor = init.draw(shape, self.key_of(&self.path.path(name)).rng());
        self.path.add(name, tensor.to_device(self.device()), true)
    }

    /// Declares a buffer: state that is saved with the model but has no gradient.
    ///
    /// A model may change it in place. After each step, every replica takes the value that the
    /// batch's first micro-batch left.
    pub fn buffer(&self, name: &str, initial: Tensor) -> Tensor {
        self.path.add(name, initial.to_device(self.device()), false)
    }

    /// Declares a [metric](crate::metrics), which evaluations report under `name`.
    pub fn metric(&self, name: &str, metric: impl Metric) -> Meter {
        let meters = &mut self.declared.borrow_mut().meters;
        let meter = Meter { name: self.path.path(name), metric: Arc::new(metric), index: meters.len() };
        meters.push(meter.clone());
        meter
    }

    /// Also saves the tensor of the full name `original` as `name`, as PyTorch does with tied weights.
    pub fn alias(&self, name: &str, original: &str) {
        self.declared.borrow_mut().aliases.push((self.path.path(name), original.to_owned()));
    }

    /// What the [fit pass](crate::Pipeline::fit) has learnt: a vocabulary's size for an embedding, or
    /// a target's mean to predict in its units.
    pub fn fitted(&self) -> &Arc<Fitted> {
        self.fitted
    }

    /// Where this build of the model runs. Parameters and buffers go there by themselves, and a
    /// constant tensor of your own must be put there.
    pub fn device(&self) -> Device {
        self.path.device()
    }

    /// The place as tch knows it.
    pub fn path(&self) -> &nn::Path<'a> {
        &self.path
    }

    /// That of the initial values of the parameter with this full name.
    pub(super) fn key_of(&self, name: &str) -> Key {
        self.key.named("weights").named(name)
    }

    pub(super) fn declare(&self, table: Arc<Table>) {
        self.declared.borrow_mut().tables.push(table);
    }

    pub(super) fn name(&self) -> String {
        self.path.components().collect::<Vec<_>>().join(".")
    }
}

impl<'a> Borrow<nn::Path<'a>> for Vars<'a> {
    fn borrow(&self) -> &nn::Path<'a> {
        &self.path
    }
}

impl<'a, N: Display> Div<N> for &Vars<'a> {
    type Output = Vars<'a>;

    fn div(self, name: N) -> Vars<'a> {
        Vars { path: self.path.sub(name), ..*self }
    }
}

impl<'a, N: Display> Div<N> for Vars<'a> {
    type Output = Vars<'a>;

    fn div(self, name: N) -> Vars<'a> {
        &self / name
    }
}
