//! Data-parallel training as a [Timely](timely) dataflow whose timestamps are epochs.
//!
//! Every sample is trained exactly once per epoch, each run checks that as it goes, and the
//! number of workers does not change the model.
//!
//! ```no_run
#![doc = include_str!("../examples/quickstart.rs")]
//! ```
//!
//! There are three levels, each built from the next:
//!
//! 1. A [`Pipeline`], with a model made of [`nn`] or `tch::nn` layers and an [`optim`]izer.
//! 2. Your own stages in it: [`map`](Pipeline::map), [`filter`](Pipeline::filter),
//!    [`flat_map`](Pipeline::flat_map), or any Timely [`operator`](Pipeline::operator).
//! 3. The [`operators`] themselves, in your own dataflow.

#![deny(missing_docs)]
#![forbid(unsafe_code)]

mod audit;
mod cli;
mod cluster;
pub mod data;
pub mod features;
pub mod metrics;
pub mod nn;
pub mod operators;
pub mod optim;
mod plan;
mod run;
mod state;
mod step;

use epochflow_core::{error, exit, order, panics, timeline, whole_file, wording};
use epochflow_torch as device;

pub use arrow;
#[cfg(feature = "arrow2")]
pub use arrow2;
pub use clap;
#[doc(hidden)]
pub use cli::command_line;
pub use cluster::Cluster;
pub use data::{samples::Samples, source::Source};
#[doc(inline)]
pub use error::{Error, ErrorKind, Result};
pub use nn::hardware::{DeviceKind, Precision, WireFormat};
#[doc(inline)]
pub use order::Rng;
pub use run::{Flags, Pipeline, Reading, Trainer, callbacks};
pub use tch;
pub use timely;

/// The manual's Rust blocks, as doc tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/callbacks.md")]
    struct Callbacks;
    #[doc = include_str!("../docs/data.md")]
    struct Data;
    #[doc = include_str!("../docs/evaluation.md")]
    struct Evaluation;
    #[doc = include_str!("../docs/features.md")]
    struct Features;
    #[doc = include_str!("../docs/hugging-face.md")]
    struct HuggingFace;
    #[doc = include_str!("../docs/images.md")]
    struct Images;
    #[doc = include_str!("../docs/operators.md")]
    struct Operators;
    #[doc = include_str!("../docs/optimizers.md")]
    struct Optimizers;
    #[doc = include_str!("../docs/pipelines.md")]
    struct Pipelines;
    #[doc = include_str!("../docs/pytorch-models.md")]
    struct PytorchModels;
    #[doc = include_str!("../docs/text.md")]
    struct Text;
    #[doc = include_str!("../docs/tutorial-operator.md")]
    struct TutorialOperator;
}

/// What a run tells of itself. Later releases may add fields.
///
/// What serde makes of these types may change. The run directory's logs are the stable form.
pub mod reports {
    pub use crate::run::Report;
    pub use crate::state::{Audit, Epoch, Evaluation, SourceAudit, Step, Usage};
}

/// What most programs need. It has no Timely names, so Timely's can be imported beside it.
pub mod prelude {
    #[doc(no_inline)]
    pub use tch::Tensor;

    #[doc(no_inline)]
    pub use crate::nn::{
        BatchNorm, Convention, Dense, Dropout, Embedding, Init, Loss, MicroBatch, Model, Predictions, Vars,
    };
    #[doc(no_inline)]
    pub use crate::optim::schedule::Length;
    #[doc(no_inline)]
    pub use crate::optim::{Adagrad, Adam, Ftrl, Recipe, RmsProp, Sgd};
    #[doc(no_inline)]
    pub use crate::{Cluster, Error, Flags, Pipeline, Result, Samples, Source};
}
