//! A callback's handle to the run.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::Tensor;

use crate::data::SortKey;
use crate::nn::{Entry, KeptWeights, Position, Weights};
use crate::optim::check_positive;
use crate::order::Key;
use crate::run::checkpoint::Saver;
use crate::run::output::Recorder;
use crate::state::DriverState;
use crate::step::Engine;
use crate::{Error, Result, Samples};

/// The run, paused between two steps.
#[doc(alias = "TrainerControl", alias = "TrainerState")]
pub struct Run<'a> {
    pub(in crate::run) steps: u64,
    pub(in crate::run) phase: u64,
    /// The name of the callback.
    pub(in crate::run) caller: String,
    /// The type of the last callback for which the trait's default `on_step` ran.
    pub(in crate::run) default_on_step: Option<TypeId>,
    pub(in crate::run) state: &'a mut DriverState,
    pub(in crate::run) saver: Option<&'a mut Saver>,
    pub(in crate::run) weights: &'a Weights,
    pub(in crate::run) engine: &'a Engine,
    pub(in crate::run) key: Key,
    /// The calls of `predict` so far.
    pub(in crate::run) predictions: usize,
    pub(in crate::run) kept_weights: &'a mut Option<KeptWeights>,
    pub(in crate::run) out: Option<&'a Path>,
    pub(in crate::run) recorder: &'a mut Recorder,
}

impl Run<'_> {
    /// The steps so far, over the whole run.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Ends the phase with no further step, and with a checkpoint. A resume with this callback
    /// does not take it up again.
    pub fn stop(&mut self) {
        self.state.stopped_by = Some(self.caller.clone());
    }

    /// The main optimizer's rate in the last step, times any scaling since.
    pub fn learning_rate(&self) -> f64 {
        self.state.learning_rate
    }

    /// Multiplies every group's rate for the rest of the phase, on top of its schedule.
    pub fn scale_learning_rate(&mut self, factor: f64) -> Result<()> {
        check_positive("the factor of the learning rate", factor)?;
        self.state.rate_factor *= factor;
        self.state.learning_rate *= factor;
        Ok(())
    }

    /// Returns a copy of every parameter and buffer, by name. That brings each sharded table here, whole.
    pub fn tensors(&self) -> Result<BTreeMap<String, Tensor>> {
        self.weights.tensors_between_steps()
    }

    /// Runs [`Model::predict`](crate::nn::Model::predict) on some rows, with the weights of this moment, and returns its
    /// columns. The rows pass through no stage, and are one micro-batch on worker 0. Training does not notice it.
    #[doc(alias("generate", "sample", "inference"))]
    pub fn predict(&mut self, records: RecordBatch) -> Result<RecordBatch> {
        if records.num_rows() == 0 {
            return Err(Error::user("there are no rows to predict for; give at least one"));
        }
        // Each call draws other random numbers, as a loop that samples tokens needs.
        let index = self.predictions;
        self.predictions += 1;
        let position = Position {
            step: self.steps,
            index,
            offset: 0,
            batch_rows: records.num_rows() as u64,
            is_count_fixed: true,
        };
        let key = self.key.named("callback").with(self.steps).with(index as u64);
        self.engine.predict(Samples::new(records, 0, SortKey::new(0), 0, key), position)
    }

    /// Makes the phase end with the weights of this moment, unless later ones are kept.
    pub fn keep_weights(&mut self) -> Result<()> {
        let directory = self.out.map_or_else(std::env::temp_dir, Path::to_owned);
        *self.kept_weights = Some(KeptWeights::copy_of(self.weights, &directory)?);
        self.state.kept = Some((self.steps, self.caller.clone()));
        Ok(())
    }

    /// Asks for a checkpoint before the next step.
    pub fn checkpoint(&mut self) -> Result<()> {
        if self.saver.is_none() {
            return Err(needs_out());
        }
        self.state.checkpoint_due = true;
        Ok(())
    }

    /// Like [`checkpoint`](Self::checkpoint), but this one stays, as `checkpoints/best`, until another is the best.
    pub fn checkpoint_as_best(&mut self) -> Result<()> {
        self.checkpoint()?;
        self.state.best.insert(self.phase, self.steps);
        Ok(())
    }

    /// Waits until the last checkpoint that this start has taken is on the disk, and returns its folder. The
    /// folder stays there at least until the callback returns.
    pub fn last_checkpoint(&mut self) -> Result<Option<PathBuf>> {
        self.saver.as_mut().map_or(Ok(None), |saver| saver.wait())
    }

    /// Keeps a value, as JSON, for the rest of the phase and in its checkpoints.
    #[doc(alias = "state_dict", alias = "save_state")]
    pub fn remember<T: Serialize>(&mut self, key: &str, value: &T) -> Result<()> {
        let value = serde_json::to_value(value)
            .map_err(|cause| Error::user(format!("cannot remember {key:?}: {cause}")))?;
        self.state.memory.entry(self.caller.clone()).or_default().insert(key.to_owned(), value);
        Ok(())
    }

    /// Returns what was last [remembered](Self::remember) under `key`.
    #[doc(alias = "load_state_dict", alias = "load_state")]
    pub fn recall<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.state
            .memory
            .get(&self.caller)
            .and_then(|own| own.get(key))
            .map(T::deserialize)
            .transpose()
            .map_err(|cause| {
                Error::user(format!(
                    "cannot recall {key:?}: {cause}; use the same type, and only finite numbers"
                ))
            })
    }

    /// Keeps a copy of a tensor for the rest of the phase and in its checkpoints.
    pub fn remember_tensor(&mut self, key: &str, tensor: &Tensor) -> Result<()> {
        let entry =
            Entry::copy_of(tensor).map_err(|error| error.within(format!("cannot remember {key:?}")))?;
        self.state.tensors.insert((self.caller.clone(), key.to_owned()), entry);
        Ok(())
    }

    /// Returns a copy on the CPU of the tensor that was last [remembered](Self::remember_tensor) under `key`.
    pub fn recall_tensor(&self, key: &str) -> Result<Option<Tensor>> {
        self.state.tensors.get(&(self.caller.clone(), key.to_owned())).map(Entry::to_tensor).transpose()
    }

    /// Prints a line with the run's progress, unless the run is quiet.
    #[doc(alias = "print", alias = "log")]
    pub fn say(&self, text: impl Display) {
        self.recorder.say(&text.to_string());
    }

    /// Adds a point to the TensorBoard scalar `own/name`, if the run has a directory.
    #[doc(alias = "add_scalar")]
    pub fn plot(&mut self, name: &str, value: f64) -> Result<()> {
        self.recorder.plot(name, self.steps, value)
    }

    /// Takes back this callback's stop.
    pub(super) fn cancel_stop(&mut self) {
        self.state.stopped_by.take_if(|name| *name == self.caller);
    }
}

pub(super) fn needs_out() -> Error {
    Error::settings("a checkpoint needs a run directory; give --out")
}
