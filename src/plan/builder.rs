//! The public `Plan` and its setters.

use std::path::PathBuf;
use std::sync::Arc;

use super::settings::Settings;
use crate::data::{Manifest, Packing, Sampler};
use crate::nn::weights_file;
use crate::{DeviceKind, Error, Precision, Result, Source, WireFormat};

/// Opened data, and the settings that every worker's operators follow.
///
/// Make one before starting the workers, and give each a clone. The settings are those of
/// [`Pipeline`](crate::Pipeline) and [`Trainer`](crate::Trainer), which describe them.
#[doc(alias = "config", alias = "dataset")]
#[derive(Clone)]
#[must_use]
pub struct Plan {
    pub(crate) manifest: Arc<Manifest>,
    pub(crate) settings: Settings,
    pub(crate) selection: Selection,
    /// The tokens in each block of a mixture by tokens, once they are counted.
    pub(crate) block_tokens: Option<Arc<[u64]>>,
}

/// Which blocks an epoch reads.
#[derive(Clone)]
pub(crate) enum Selection {
    /// A mixture's epoch takes its shares, and any other takes all blocks.
    Weighted,
    /// It takes every block once, even of a mixture.
    All,
    Only(Arc<[u32]>),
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
            settings: Settings::default(),
            selection: Selection::Weighted,
            block_tokens: None,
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
        self.settings.batch_tokens = None;
        self
    }

    /// See [`Pipeline::batch_tokens`](crate::Pipeline::batch_tokens).
    pub fn batch_tokens(mut self, column: &str, tokens: u64) -> Self {
        self.settings.batch_tokens = Some((column.to_owned(), tokens));
        self
    }

    /// See [`Pipeline::micro_batches_by_length`](crate::Pipeline::micro_batches_by_length).
    pub fn micro_batches_by_length(mut self, column: &str) -> Self {
        self.settings.micro_batches_by_length = Some(column.to_owned());
        self
    }

    /// Says how the [`pack`](crate::operators::Pack::pack) operator works.
    pub fn packing(mut self, packing: Packing) -> Self {
        self.settings.packing = Some(packing);
        self
    }

    /// See [`Pipeline::sampler`](crate::Pipeline::sampler).
    pub fn sampler(mut self, sampler: Sampler) -> Self {
        self.settings.sampler = Some(sampler);
        self
    }

    /// See [`Trainer::seed`](crate::Trainer::seed).
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// See [`Trainer::epochs`](crate::Trainer::epochs).
    pub fn epochs(mut self, epochs: u64) -> Self {
        self.settings.epochs = epochs;
        self.settings.steps = None;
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

    /// See [`Trainer::wire_format`](crate::Trainer::wire_format).
    pub fn wire_format(mut self, format: WireFormat) -> Self {
        self.settings.wire = Some(format);
        self
    }

    /// Fills in the [`sample_ids`](crate::reports::Step::sample_ids) of worker 0's steps.
    pub fn log_samples(mut self) -> Self {
        self.settings.log_samples = true;
        self
    }

    /// See [`Trainer::init_weights`](crate::Trainer::init_weights).
    pub fn init_weights(mut self, file: impl Into<PathBuf>) -> Self {
        self.settings.init_weights = Some(weights_file(&file.into()));
        self
    }

    /// See [`Trainer::new_weights`](crate::Trainer::new_weights).
    pub fn new_weights(mut self, pattern: &str) -> Self {
        self.settings.new_weights.push(pattern.to_owned());
        self
    }

    /// See [`Trainer::rename_weights`](crate::Trainer::rename_weights).
    pub fn rename_weights(mut self, from: &str, to: &str) -> Self {
        self.settings.conversion.renames.push((from.to_owned(), to.to_owned()));
        self
    }

    /// See [`Trainer::transpose_weights`](crate::Trainer::transpose_weights).
    pub fn transpose_weights(mut self, pattern: &str) -> Self {
        self.settings.conversion.transposed.push(pattern.to_owned());
        self
    }

    /// The rows in the data, before any stage.
    pub fn rows(&self) -> u64 {
        self.manifest.rows()
    }
}
