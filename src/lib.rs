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

#![deny(missing_docs, unsafe_code)]

mod cli;
mod cluster;
pub mod data;
mod device;
mod error;
pub mod features;
pub mod metrics;
pub mod nn;
pub mod operators;
pub mod optim;
mod plan;
mod run;
mod timeline;
mod whole_file;
mod wording;

pub use arrow;
#[doc(hidden)]
pub use cli::command_line;
pub use cluster::Cluster;
pub use data::{Samples, Source};
pub use error::{Error, ErrorKind, Result};
pub use nn::{DeviceKind, Precision};
pub use plan::Rng;
pub use run::{Evaluation, Flags, Pipeline, Reading, Report, Trainer, callbacks};
pub use tch;
pub use timely;

/// What most programs need. It has no Timely names, so Timely's can be imported beside it.
pub mod prelude {
    pub use tch::Tensor;

    pub use crate::nn::{
        BatchNorm, Convention, Dense, Dropout, Embedding, Init, Loss, MicroBatch, Model, Vars,
    };
    pub use crate::optim::schedule::Length;
    pub use crate::optim::{Adagrad, Adam, Ftrl, Recipe, RmsProp, Sgd};
    pub use crate::{Cluster, Error, Flags, Pipeline, Result, Samples, Source};
}
