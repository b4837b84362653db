//! The training dataflow as Timely operators, for wiring by hand and for operators of your own.
//!
//! ```text
//! partition → stages → shuffle_buffer → stages → batch → stages → forward_backward → allreduce
//!     │  ▲                 │  ▲                   │  ▲                │   │  ▲          │
//!     │  └───── credit ────┘  └───── credit ──────┘  └──── credit ────┘   │  └─ weights ┘
//!     └──── planned ────────────────► audit ◄──────────── trained ────────┘
//! ```
//!
//! Start with [`Flow::build`]. `examples/by_hand.rs` is a whole program.

mod allreduce;
mod audit;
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
mod shuffle_buffer;
mod stages;
mod stash;
mod watching;

pub use allreduce::{Allreduce, Step};
pub use audit::{Audit, Epoch, Ledger, Usage};
pub use batch::Batch;
pub(crate) use checkpoint::{Checkpoint, Keeping, Origin, Share, Snapshot, Standing, State, refusal};
pub(crate) use fit::summarise;
pub use flow::{Flow, Outputs};
pub(crate) use forward_backward::Scores;
pub use forward_backward::{ForwardBackward, Gradients};
pub(crate) use pause::{Agenda, Pause, Release};
pub use plan::Plan;
pub(crate) use plan::{Purpose, Settings};
pub use shuffle_buffer::ShuffleBuffer;
pub use stages::Stages;
pub(crate) use stages::{apply_fit, decode_images, validation_split};
use timely::dataflow::StreamVec;

use crate::Samples;

/// The epoch, and within it the window, the round or the step.
///
/// The second part counts windows up to `shuffle_buffer`, rounds (a few batches' worth of the
/// shuffled window) up to `batch`, and the epoch's steps from there on.
pub type Time = (u64, u64);

/// The stream that stages and your own operators take and return.
pub type SampleStream<'scope> = StreamVec<'scope, Time, Samples>;
pub(crate) use watching::watched;
