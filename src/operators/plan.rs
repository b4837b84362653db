//! The data and the settings of a run.

use std::path::PathBuf;
use std::sync::Arc;

use super::checkpoint::Cursor;
use super::{Checkpoint, Origin, Settings, Share, Standing};
use crate::data::{Fitted, Manifest};
use crate::nn::Weights;
use crate::optim::{check_fraction, check_learning_rate, check_positive};
use crate::order::{BatchLayout, Key, SampleOrder};
use crate::{DeviceKind, Error, Precision, Result, Source};

/// The default shuffle buffer holds this much.
const BUFFER_BYTES: u64 = 256 << 20;
/// A row's id and its place in the shuffle, which count against that budget.
const ROW_OVERHEAD_BYTES: u64 = 32;
/// The shuffle hands on an eighth of its buffer at a time, within these bounds and in whole batches.
const ROUND_BYTES: (u64, u64) = (1 << 20, 8 << 20);
const MOST_BATCHES_IN_ROUND: u64 = 16;
const MOST_MICRO_BATCHES: u64 = 1 << 16;
const MOST_PREFETCHED: u64 = 1024;
const MOST_THREADS: u64 = 4096;

/// Opened data, and the settings that every worker's operators follow.
///
/// Make one before starting the workers, and give each a clone. The settings are those of
/// [`Pipeline`](crate::Pipeline) and [`Trainer`](crate::Trainer), which describe them.
#[derive(Clone)]
#[must_use]
pub struct Plan {
    pub(crate) manifest: Arc<Manifest>,
    pub(crate) settings: Settings,
    pub(crate) resume: Option<Arc<Checkpoint>>,
    /// Where an earlier dataflow of the phase stood on this worker, when its manifest changed.
    pub(crate) carried: Option<Arc<(Standing, Share)>>,
    pub(crate) fitted: Arc<Fitted>,
    pub(crate) origin: Origin,
    /// Whether training rests for a [`Pause`](super::Pause) to be released.
    pub(crate) driven: bool,
    pub(crate) purpose: Purpose,
    /// Those of a resting run or of an earlier phase, to use instead of new ones.
    pub(crate) weights: Option<Weights>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Purpose {
    Train,
    Fit,
    Evaluate,
    /// The predictions carry these columns of the data.
    Predict {
        keys: Vec<String>,
    },
}

impl Plan {
    /// Lists the files and checks their columns.
    pub fn new(source: impl Into<Source>) -> Result<Self> {
        let source = source.into();
        if source.follows {
            return Err(Error::settings("only a trainer can follow files; make a new plan when they change"));
        }
        Manifest::open(&source).map(Self::over)
    }

    pub(crate) fn over(manifest: Manifest) -> Self {
        Self {
            manifest: Arc::new(manifest),
            carried: None,
            fitted: Arc::default(),
            settings: Settings::default(),
            resume: None,
            origin: Origin::default(),
            driven: false,
            purpose: Purpose::Train,
            weights: None,
        }
    }

    /// See [`Pipeline::shuffle_buffer`](crate::Pipeline::shuffle_buffer).
    pub fn shuffle_buffer(mut self, rows: u64) -> Self {
        self.settings.shuffle_buffer = Some(rows);
        self
    }

    /// See [`Pipeline::batch`](crate::Pipeline::batch).
    pub fn batch_size(mut self, rows: u64) -> Self {
        self.settings.batch_size = rows;
        self
    }

    /// See [`Trainer::seed`](crate::Trainer::seed).
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// See [`Trainer::epochs`](crate::Trainer::epochs).
    pub fn epochs(mut self, epochs: u64) -> Self {
        (self.settings.epochs, self.settings.steps) = (epochs, None);
        self
    }

    /// See [`Trainer::steps`](crate::Trainer::steps).
    pub fn steps(mut self, steps: u64) -> Self {
        self.settings.steps = Some(steps);
        self
    }

    /// See [`Trainer::max_steps`](crate::Trainer::max_steps).
    pub fn max_steps(mut self, steps: u64) -> Self {
        self.settings.max_steps = Some(steps);
        self
    }

    /// See [`Trainer::micro_batches`](crate::Trainer::micro_batches).
    pub fn micro_batches(mut self, count: u64) -> Self {
        self.settings.micro_batches = Some(count);
        self
    }

    /// See [`Trainer::threads_per_worker`](crate::Trainer::threads_per_worker).
    pub fn threads_per_worker(mut self, threads: usize) -> Self {
        self.settings.threads_per_worker = Some(threads);
        self
    }

    /// See [`Trainer::device`](crate::Trainer::device).
    pub fn device(mut self, device: DeviceKind) -> Self {
        self.settings.device = device;
        self
    }

    /// See [`Trainer::precision`](crate::Trainer::precision).
    pub fn precision(mut self, precision: Precision) -> Self {
        self.settings.precision = precision;
        self
    }

    /// Has worker 0's steps carry their [`sample_ids`](super::Step::sample_ids).
    pub fn log_samples(mut self) -> Self {
        self.settings.log_samples = true;
        self
    }

    /// See [`Trainer::init_weights`](crate::Trainer::init_weights).
    pub fn init_weights(mut self, file: impl Into<PathBuf>) -> Self {
        self.settings.init_weights = Some(file.into());
        self
    }

    /// See [`Trainer::new_weights`](crate::Trainer::new_weights).
    pub fn new_weights(mut self, pattern: &str) -> Self {
        self.settings.new_weights.push(pattern.to_owned());
        self
    }

    /// The rows in the data, before any stage.
    pub fn rows(&self) -> u64 {
        self.manifest.rows()
    }

    /// What the user should be told: a file left out, or a buffer too small to mix the data.
    pub fn warnings(&self) -> Vec<String> {
        let order = self.order();
        let mixing = order.buffer_that_mixes(&self.manifest.block_rows()).map(|needed| {
            format!(
                "a shuffle buffer of {} rows holds so few of the data's blocks that rows sorted on disk \
                 will stay together; --shuffle-buffer {needed} would mix them",
                order.buffer_rows
            )
        });
        self.manifest.warnings.iter().cloned().chain(mixing).collect()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Settings { batch_size, micro_batches, threads_per_worker, lr, .. } = self.settings;
        let within = |flag: &str, value: u64, least: u64, most: u64| {
            if (least..=most).contains(&value) {
                return Ok(());
            }
            Err(Error::settings(format!("{flag} is {value}; choose from {least} to {most}")))
        };
        within("--batch-size", batch_size, 1, u32::MAX.into())?;
        within("--eval-batch-size", self.settings.eval_batch_size.unwrap_or(1), 1, u32::MAX.into())?;
        within("--eval-batches", self.settings.eval_batches.unwrap_or(1), 1, u64::MAX)?;
        within("--prefetch", self.settings.prefetch, 0, MOST_PREFETCHED)?;
        within("--shuffle-buffer", self.order().buffer_rows, 0, u32::MAX.into())?;
        within("--micro-batches", micro_batches.unwrap_or(1), 1, MOST_MICRO_BATCHES)?;
        within("--threads-per-worker", threads_per_worker.unwrap_or(1) as u64, 1, MOST_THREADS)?;
        if let Some(fraction) = self.settings.validation_split {
            check_positive("--validation-split", fraction)
                .and(check_fraction("--validation-split", fraction))?;
        }
        lr.map_or(Ok(()), check_learning_rate)
    }

    /// Where training begins.
    pub(crate) fn standing(&self) -> Standing {
        let Origin { epoch, steps, samples, .. } = self.origin;
        let fresh = Standing { steps, samples, ..Standing::default() }.at_start_of(epoch, &self.origin);
        self.resume.as_ref().map_or(self.carried.as_ref().map_or(fresh, |carried| carried.0), |checkpoint| {
            checkpoint.state.standing
        })
    }

    pub(super) fn cursor(&self) -> Cursor {
        self.standing().cursor
    }

    /// The first epoch that is not trained.
    pub(crate) fn end_epoch(&self) -> u64 {
        self.settings.steps.map_or(self.origin.epoch.saturating_add(self.settings.epochs), |_| u64::MAX)
    }

    /// The run's steps at which training stops, if the epochs have not ended before.
    pub(crate) fn last_step(&self) -> Option<u64> {
        let length = self.settings.steps.map(|steps| self.origin.steps.saturating_add(steps));
        length.into_iter().chain(self.settings.max_steps).min()
    }

    pub(super) fn trains(&self) -> bool {
        self.purpose == Purpose::Train
    }

    pub(crate) fn key(&self) -> Key {
        Key::new(self.settings.seed)
    }

    /// It may be more than the rows that there are.
    pub(crate) fn buffer_rows(&self) -> u64 {
        self.settings
            .shuffle_buffer
            .unwrap_or((BUFFER_BYTES / (self.manifest.row_bytes() + ROW_OVERHEAD_BYTES)).max(1))
    }

    pub(crate) fn order(&self) -> SampleOrder {
        SampleOrder { key: self.key(), buffer_rows: self.buffer_rows().min(self.rows()) }
    }

    /// A file that is gone, though the rest of the epoch needs it.
    pub(crate) fn lacks(&self) -> Option<&str> {
        let cursor = Some(self.cursor()).filter(|cursor| cursor.batched > 0)?;
        let windows = self.order().windows(&self.manifest.block_rows(), cursor.epoch);
        self.manifest.gone_among(windows.into_iter().skip(cursor.window as usize).flatten())
    }

    pub(crate) fn cut(&self, workers: usize) -> BatchLayout {
        let (workers, Settings { batch_size, micro_batches, .. }) = (workers as u64, &self.settings);
        BatchLayout { batch_rows: *batch_size, micro_batches: micro_batches.unwrap_or(workers), workers }
    }

    pub(crate) fn round_rows(&self) -> u64 {
        let row_bytes = self.manifest.row_bytes();
        let rows = (self.order().buffer_rows / 8).clamp(ROUND_BYTES.0 / row_bytes, ROUND_BYTES.1 / row_bytes);
        let batches = rows / self.settings.batch_size;
        batches.clamp(1, MOST_BATCHES_IN_ROUND) * self.settings.batch_size
    }

    /// The threads that libtorch gets on each worker.
    pub(crate) fn threads(&self, workers_on_host: usize) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let shared = if self.settings.micro_batches.is_some() { 1 } else { cores / workers_on_host };
        self.settings.threads_per_worker.unwrap_or(shared.max(1))
    }

    /// The settings with the buffer that is in force.
    pub(crate) fn resolved(&self) -> serde_json::Value {
        let settings = Settings { shuffle_buffer: Some(self.order().buffer_rows), ..self.settings.clone() };
        serde_json::to_value(settings).expect("settings are plain values")
    }

    pub(crate) fn describe_data(&self) -> String {
        format!("{} rows with the fingerprint {:016x}", self.rows(), self.manifest.fingerprint())
    }

    /// What all processes must have in common.
    pub(crate) fn terms(&self) -> Vec<(String, String)> {
        let settings = self.resolved();
        let settings = settings.as_object().into_iter().flatten().map(|(name, value)| {
            let value = if value.is_null() { "not set".to_owned() } else { value.to_string() };
            (format!("--{}", name.replace('_', "-")), value)
        });

        // The data comes before the settings, since other data changes the default buffer too.
        let facts = [
            ("epochflow", env!("CARGO_PKG_VERSION").to_owned()),
            ("the task", format!("{:?}", self.purpose)),
            ("the data", self.describe_data()),
            ("the way to read it", self.manifest.source.describe_rules()),
            ("--skip-bad-rows", self.manifest.source.most_bad_rows().to_string()),
            ("--follow-files", self.manifest.source.follows.to_string()),
        ];
        facts
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value))
            .chain(settings)
            .chain(self.settings.own.clone())
            .collect()
    }
}
