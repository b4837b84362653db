//! The settings that every worker's operators follow.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use crate::data::{Packing, Sampler};
use crate::nn::Conversion;
use crate::state::PhaseStart;
use crate::{DeviceKind, Precision, WireFormat};

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Settings {
    pub(crate) seed: u64,
    pub(crate) epochs: u64,
    /// The length in steps, which takes the place of that in epochs.
    pub(crate) steps: Option<u64>,
    pub(crate) max_steps: Option<u64>,
    pub(crate) batch_size: u64,
    /// A column of lists, and the most items in a batch. That takes the place of the batch size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) batch_tokens: Option<(String, u64)>,
    /// The column of lists by whose lengths a batch is cut into micro-batches.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) micro_batches_by_length: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) packing: Option<Packing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) sampler: Option<Sampler>,
    /// A description of the last tokenizer among the stages.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tokenizer: Option<String>,
    pub(crate) shuffle_buffer: Option<u64>,
    pub(crate) micro_batches: Option<u64>,
    pub(crate) device: DeviceKind,
    pub(crate) precision: Precision,
    /// A resume fills this in, unless it is given.
    pub(crate) wire: Option<WireFormat>,
    pub(crate) shard_tables: bool,
    pub(crate) lr: Option<f64>,
    pub(crate) log_samples: bool,
    pub(crate) validation_split: Option<f64>,
    pub(crate) eval_batch_size: Option<u64>,
    pub(crate) eval_batches: Option<u64>,
    #[serde(skip)]
    pub(crate) prefetch: u64,
    /// The program's own settings, by name.
    #[serde(skip)]
    pub(crate) own: BTreeMap<String, String>,
    #[serde(skip)]
    pub(crate) threads_per_worker: Option<usize>,
    #[serde(skip)]
    pub(crate) init_weights: Option<PathBuf>,
    #[serde(skip)]
    pub(crate) new_weights: Vec<String>,
    #[serde(skip)]
    pub(crate) conversion: Conversion,
    /// `init_weights` is the run's own model, so no tensor of it may be left over.
    #[serde(skip)]
    pub(crate) takes_whole_model: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            seed: 0,
            epochs: 1,
            steps: None,
            max_steps: None,
            batch_size: 32,
            batch_tokens: None,
            micro_batches_by_length: None,
            packing: None,
            sampler: None,
            tokenizer: None,
            shuffle_buffer: None,
            micro_batches: None,
            device: DeviceKind::Cpu,
            precision: Precision::F32,
            wire: None,
            shard_tables: false,
            lr: None,
            log_samples: false,
            validation_split: None,
            eval_batch_size: None,
            eval_batches: None,
            prefetch: 3,
            own: BTreeMap::new(),
            threads_per_worker: None,
            init_weights: None,
            new_weights: Vec::new(),
            conversion: Conversion::default(),
            takes_whole_model: false,
        }
    }
}

impl Settings {
    /// The threads that libtorch gets on each worker.
    pub(crate) fn threads(&self, workers_on_host: usize) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let default = if self.micro_batches.is_some() { 1 } else { cores / workers_on_host };
        self.threads_per_worker.unwrap_or(default.max(1))
    }

    /// The column whose lengths decide the batches or the micro-batches.
    pub(crate) fn length_column(&self) -> Option<&String> {
        self.batch_tokens.as_ref().map(|(column, _)| column).or(self.micro_batches_by_length.as_ref())
    }

    /// The first epoch that is not trained, in a phase that begins at `start`.
    pub(crate) fn end_epoch(&self, start: &PhaseStart) -> u64 {
        if self.steps.is_some() { u64::MAX } else { start.epoch.saturating_add(self.epochs) }
    }

    /// The run's steps at which training stops, if the epochs have not ended before.
    pub(crate) fn last_step(&self, start: &PhaseStart) -> Option<u64> {
        let length = self.steps.map(|steps| start.steps.saturating_add(steps));
        length.into_iter().chain(self.max_steps).min()
    }

    /// Takes from `run` the settings that hold for all phases.
    pub(crate) fn with_run_settings(self, run: &Self) -> Self {
        Self {
            max_steps: run.max_steps,
            log_samples: run.log_samples,
            wire: run.wire,
            own: run.own.clone(),
            init_weights: run.init_weights.clone(),
            new_weights: run.new_weights.clone(),
            conversion: run.conversion.clone(),
            ..self.with_compute_settings(run)
        }
    }

    /// Takes from `run` the settings that also hold for the passes that do not train.
    pub(crate) fn with_compute_settings(self, run: &Self) -> Self {
        let Self {
            seed, micro_batches, threads_per_worker, prefetch, device, precision, shard_tables, ..
        } = *run;
        Self { seed, micro_batches, threads_per_worker, prefetch, device, precision, shard_tables, ..self }
    }
}
