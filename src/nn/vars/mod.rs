//! Where a model declares its parameters, buffers, metrics and embedding tables.

mod declared;
mod init;
mod meter;
mod table;

use std::borrow::Borrow;
use std::cell::RefCell;
use std::fmt::Display;
use std::ops::Div;
use std::sync::Arc;

use tch::{Device, Tensor, nn};

pub(super) use self::declared::{Alias, Declared, DeclaredPretrained, LoadedFile, LoraNames};
pub use self::init::Init;
pub use self::meter::Meter;
pub(super) use self::table::Table;
use crate::data::Fitted;
use crate::metrics::Metric;
use crate::order::Key;

/// The framework whose defaults the layers take.
///
/// | | `PyTorch` | `Keras` |
/// |---|---|---|
/// | [`Dense`](super::Dense) weight, bias | uniform in ±1/√inputs | Glorot uniform, zero |
/// | [`BatchNorm`](super::BatchNorm) momentum, epsilon | 0.1, 1e-5 | 0.01, 1e-3 |
/// | running variance | unbiased | biased; unbiased for images |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Convention {
    /// The defaults of `torch.nn`.
    #[default]
    PyTorch,
    /// The defaults of `keras.layers`.
    Keras,
}

/// A path in a model's tree of names, under which layers declare their tensors. `vars / "encoder" / 0` is the
/// path `encoder.0`.
///
/// You can pass it wherever a `tch::nn` layer takes a path.
#[derive(Clone, Debug)]
#[doc(alias("VarStore", "VarBuilder", "Path", "scope"))]
pub struct Vars<'a> {
    path: nn::Path<'a>,
    key: Key,
    pub(super) convention: Convention,
    pub(super) declared: &'a RefCell<Declared>,
    /// What the first build has declared, unless this is that build. Only its tensors' values are used.
    pub(super) first_build: Option<&'a Declared>,
    fitted: &'a Arc<Fitted>,
}

impl<'a> Vars<'a> {
    pub(super) fn new(
        store: &'a nn::VarStore,
        key: Key,
        declared: &'a RefCell<Declared>,
        first_build: Option<&'a Declared>,
        fitted: &'a Arc<Fitted>,
    ) -> Self {
        Self { path: store.root(), key, convention: Convention::default(), declared, first_build, fitted }
    }

    /// Returns the same path, with other defaults for the layers in and below it.
    pub fn with_convention(&self, convention: Convention) -> Self {
        Self { convention, ..self.clone() }
    }

    /// Declares a parameter. Its initial value depends only on the seed, its full name and shape.
    #[doc(alias("register_parameter", "add_weight"))]
    pub fn parameter(&self, name: &str, shape: &[i64], init: Init) -> Tensor {
        let tensor = init.draw(shape, self.key_of(&self.path.path(name)).rng());
        self.path.add(name, tensor.to_device(self.device()), true)
    }

    /// Declares a buffer: state that is saved with the model but has no gradient.
    ///
    /// A model may change it in place. After each step, every replica takes the value that the
    /// batch's first micro-batch left.
    #[doc(alias = "register_buffer")]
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

    /// Gives the tensor whose full name is `original` the second name `name`. Patterns and files may use either,
    /// and it is saved once, as Hugging Face saves tied weights.
    #[doc(alias = "tie_weights")]
    pub fn tie(&self, name: &str, original: &str) {
        self.declare_alias(name, original, false);
    }

    /// Like [`tie`](Self::tie), but saves a copy under `name` too, as PyTorch's strict `load_state_dict` needs.
    pub fn alias(&self, name: &str, original: &str) {
        self.declare_alias(name, original, true);
    }

    fn declare_alias(&self, name: &str, original: &str, is_saved: bool) {
        let alias = Alias { name: self.path.path(name), original: original.to_owned(), is_saved };
        self.declared.borrow_mut().aliases.push(alias);
    }

    /// Splits a name such as `layers.0.weight` into the path of its layer and its last part.
    pub(super) fn locate<'name>(&self, name: &'name str) -> (Self, &'name str) {
        let mut parts = name.split('.');
        let last = parts.next_back().unwrap_or_default();
        (parts.fold(self.clone(), |vars, part| vars / part), last)
    }

    /// Returns what the [fit pass](crate::Pipeline::fit) has learnt, such as a vocabulary's size for an
    /// embedding, or a target's mean to predict in its units.
    pub fn fitted(&self) -> &Arc<Fitted> {
        self.fitted
    }

    /// Returns the device that this build of the model runs on. Parameters and buffers are moved there for
    /// you, but you must move your own constant tensors.
    pub fn device(&self) -> Device {
        self.path.device()
    }

    /// Returns the path as tch's own type.
    pub fn path(&self) -> &nn::Path<'a> {
        &self.path
    }

    /// Returns the random key for the initial values of the parameter with this full name.
    pub(super) fn key_of(&self, name: &str) -> Key {
        self.key.named("weights").named(name)
    }

    pub(super) fn declare_table(&self, table: Arc<Table>) {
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
