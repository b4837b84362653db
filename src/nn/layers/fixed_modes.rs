//! What TorchScript and exported graphs need when they run in another mode than the model.

use std::path::Path;
use std::sync::Once;

use tch::Tensor;

use crate::device::FixedModes;
use crate::error::print_warning;
use crate::nn::micro_batch::MicroBatch;

/// `trains` is false for a module that is meant to stay in evaluation. `advice` says how to get both modes.
pub(super) fn warn_of_fixed_modes(
    modes: FixedModes,
    trains: bool,
    path: &Path,
    advice: &str,
    batch: &MicroBatch,
) {
    if modes.training {
        batch.warn(&format!(
            "{path:?} was recorded in train(), so its dropout or BatchNorm stays in training mode, and evaluations \
             and predictions are wrong; {advice}"
        ));
    } else if modes.evaluation && trains && batch.is_training() {
        batch.warn(&format!(
            "{path:?} was recorded in eval(), so it trains with no dropout and with frozen BatchNorm; {advice}, \
             or call always_eval if that is meant"
        ));
    }
}

/// Turns cuDNN off for the process, if these parameters are an RNN's on a GPU.
pub(super) fn allow_rnn_backward_in_eval<'a>(mut parameters: impl Iterator<Item = (&'a str, &'a Tensor)>) {
    static ONCE: Once = Once::new();
    if parameters.any(|(name, tensor)| name.ends_with("weight_hh_l0") && tensor.device().is_cuda()) {
        ONCE.call_once(|| {
            print_warning(
                "cuDNN is off, since its RNNs have no backward pass in eval(); convolutions are slower",
            );
            tch::Cuda::set_user_enabled_cudnn(false);
        });
    }
}
