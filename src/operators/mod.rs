//! The training dataflow as Timely operators, for wiring by hand and for operators of your own.
//!
//! ```text
//! partition → stages → shuffle_buffer → stages → batch → stages → forward_backward → allreduce
//!     │  ▲                 │  ▲                   │  ▲                │   │  ▲          │
//!     │  └───── credit ────┘  └───── credit ──────┘  └──── credit ────┘   │  └─ weights ┘
//!     └──── planned ────────────────► audit ◄──────────── trained ────────┘
//! ```
//!
//! Start with [`Flow::build`]:
//!
//! ```
//! use epochflow::operators::*;
//! use epochflow::prelude::*;
//! use epochflow::timely::dataflow::operators::{Inspect, Probe};
//!
//! fn mean(vars: &Vars) -> Result<impl Model + use<>> {
//!     let guess = vars.parameter("guess", &[1], Init::Constant(0.0));
//!     Ok(move |batch: &MicroBatch| Loss::per_row(&(batch.floats("label", 1)? - &guess).square()))
//! }
//!
//! let plan = Plan::new("pipelines/data/*.parquet")?.batch_size(500).epochs(2);
//! Cluster::workers(2).execute(move |worker| {
//!     let probe = worker.dataflow::<u64, _, _>(|scope| {
//!         let outputs = Flow::build(scope, &plan, |flow| {
//!             let batches = flow.partition().shuffle_buffer(flow).batch(flow);
//!             batches.forward_backward(flow, mean).allreduce(flow, Sgd::new(0.1))
//!         });
//!         outputs.epochs.inspect(|epoch| assert_eq!(epoch.rows, 6000)).probe().0
//!     });
//!     worker.step_or_park_while(None, || !probe.done());
//!     Ok(())
//! })?;
//! # Ok::<(), Error>(())
//! ```

pub(crate) mod allreduce;
pub(crate) mod audit;
mod batch;
mod census;
mod checkpoint;
mod credit;
mod fit;
mod flow;
mod forward_backward;
mod offload;
mod partition;
mod pause;
mod plan;
mod regroup;
mod settings;
mod shuffle_buffer;
mod stages;
mod stash;
mod watching;

pub use allreduce::Allreduce;
pub(crate) use allreduce::Step;
pub use audit::Ledger;
pub(crate) use audit::{Epoch, Usage};
pub use batch::Batch;
pub(crate) use checkpoint::{Checkpoint, Keeping, Origin, Share, Snapshot, Standing, State, refusal};
pub(crate) use fit::summarise;
pub use flow::{Flow, Outputs};
pub(crate) use forward_backward::Scores;
pub use forward_backward::{ForwardBackward, Gradients};
pub(crate) use pause::{Agenda, Pause, Release};
pub use plan::Plan;
pub(crate) use plan::Purpose;
pub(crate) use settings::Settings;
pub use shuffle_buffer::ShuffleBuffer;
pub use stages::Stages;
pub(crate) use stages::{apply_fit, decode_images, validation_split};
use timely::dataflow::StreamVec;
pub(crate) use watching::watched;

use crate::Samples;

/// The epoch, and within it the window, the round or the step.
///
/// The second part counts windows up to `shuffle_buffer`, rounds (a few batches' worth of the
/// shuffled window) up to `batch`, and the epoch's steps from there on.
pub type Time = (u64, u64);

/// The stream that stages and your own operators take and return.
pub type SampleStream<'scope> = StreamVec<'scope, Time, Samples>;

mod sealed {
    /// Keeps the operators' traits ours to implement, so that they can gain methods.
    pub trait Sealed {}

    impl Sealed for super::SampleStream<'_> {}
    impl Sealed for super::Gradients<'_> {}
}
