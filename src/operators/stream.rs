//! The timestamp and the stream type of the training scope.

use timely::dataflow::StreamVec;

use crate::Samples;

/// The epoch, and within it the window, the section or the step.
///
/// The second part counts windows up to `shuffle_buffer`, sections (a few batches' worth of the
/// shuffled window) up to `batch`, and the epoch's steps from there on.
#[doc(alias = "timestamp")]
pub type Time = (u64, u64);

/// The stream that stages and your own operators take and return.
pub type SampleStream<'scope> = StreamVec<'scope, Time, Samples>;

/// Only this crate can implement the operators' traits, so that they can gain methods.
pub trait Sealed {}

impl Sealed for SampleStream<'_> {}
