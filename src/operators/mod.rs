//! The training dataflow as Timely operators, for wiring by hand and for operators of your own.
//!
//! ```text
//! partition ═► stages ═► shuffle_buffer ═► stages ═► batch ═► stages ═► forward_backward + allreduce ═► steps
//! ```
//!
//! For text, [`pack`](Pack::pack) comes before the shuffle. Rows, their counts and the steps travel on Timely's streams. Gradients and weights go beside them, so
//! the last two are one operator. The audit follows the steps' frontier.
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

mod allreduce;
mod audit;
mod batch;
mod build;
mod by_key;
mod control;
mod count_tokens;
mod credit;
mod epoch_plans;
mod feedback;
mod feedback_loop;
mod fit;
mod flow;
mod forward_backward;
mod images;
mod join;
mod long_rows;
mod numbered;
mod offload;
mod pack;
mod partition;
mod regroup;
mod replay;
mod row_counts;
mod row_values;
mod sampler;
mod score;
mod shuffle_buffer;
mod split;
mod stages;
mod stalls;
mod stash;
mod state;
mod state_reader;
mod stepper;
mod stream;

pub use allreduce::Allreduce;
pub use batch::Batch;
pub use build::Outputs;
pub(crate) use build::{Dataflow, build_dataflow};
pub use by_key::ProcessByKey;
pub(crate) use control::{Command, Control, Event, PauseTrigger};
pub(crate) use count_tokens::count_tokens;
pub(crate) use fit::summarise;
pub use flow::Flow;
pub use forward_backward::{ForwardBackward, Gradients};
pub(crate) use images::decode_images;
pub use pack::Pack;
pub(crate) use score::Scores;
pub use shuffle_buffer::ShuffleBuffer;
pub use stages::Stages;
pub(crate) use stages::{UserStage, apply_fit};
pub(crate) use stalls::watched;
pub(crate) use state_reader::StateReader;
pub use stream::{SampleStream, Time};

pub use crate::audit::Ledger;
pub use crate::nn::micro_batch::Reported;
pub use crate::plan::Plan;
pub use crate::state::KeyedState;
