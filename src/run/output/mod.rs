//! What a run shows and writes, besides its checkpoints.

mod display;
mod log;
mod logs;
mod predictions;
mod pretrained;
mod recorder;
mod results;
mod sample_log;
mod tensorboard;
mod time_split;

pub(super) use display::{Display, describe_evaluation, one_line};
pub(super) use logs::Logs;
pub(super) use predictions::{PredictionFiles, Reshape};
pub(super) use pretrained::check_pretrained;
pub(super) use recorder::Recorder;
pub(super) use results::write_result;
