//! The data's way to the model, as the user writes it.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};

use crate::data::{Fit, Join, Packing, Pixels, Sampler, Tokenizer};
use crate::operators::{
    Batch, Flow, Pack, SampleStream, ShuffleBuffer, Stages, UserStage, apply_fit, decode_images, watched,
};
use crate::plan::Settings;
use crate::{Result, Samples, Source};

type Operator = dyn for<'scope> Fn(SampleStream<'scope>, &Flow<'scope>) -> SampleStream<'scope> + Send + Sync;

/// The stages from the files to the model, in the order that the data goes through them.
///
/// A stage before [`shuffle_buffer`](Self::shuffle_buffer) sees blocks of up to 16 MiB.
/// After it, a stage sees about a micro-batch at a time, so that is the place for one that makes
/// rows larger. After [`batch`](Self::batch) it sees exactly the micro-batches. A slow stage runs on several threads.
///
/// ```
/// use epochflow::arrow::array::{AsArray, BooleanArray};
/// use epochflow::arrow::datatypes::UInt8Type;
/// use epochflow::prelude::*;
/// # fn model(vars: &Vars) -> Result<impl Model + use<>> {
/// #     let guess = vars.parameter("guess", &[1], Init::Constant(0.0));
/// #     Ok(move |batch: &MicroBatch| Loss::per_row(&(batch.floats("label", 1)? - &guess).square()))
/// # }
///
/// let report = Pipeline::read("pipelines/data/*.parquet")
///     .filter(|samples| {
///         let labels = samples.column("label")?.as_primitive::<UInt8Type>();
///         Ok(BooleanArray::from_unary(labels, |label| label < 5))
///     })
///     .shuffle_buffer(100_000)
///     .batch(256)
///     .train(model, Sgd::new(0.1))
///     .run(Cluster::workers(2))?;
/// let epoch = &report.epochs[0];
/// assert_eq!(epoch.rows + epoch.audit.dropped, 6000);
/// # Ok::<(), Error>(())
/// ```
#[must_use = "a pipeline does nothing until it is trained and run"]
pub struct Pipeline {
    pub(in crate::run) source: Source,
    pub(in crate::run) settings: Settings,
    stages: Vec<Stage>,
    own_operators: usize,
    pub(super) has_stage_before_sampler: bool,
}

enum Stage {
    Pack,
    ShuffleBuffer,
    Batch,
    Fit(Arc<Fit>),
    Join(Box<Join>),
    Operator(Box<Operator>),
}

impl Pipeline {
    /// Starts from a file, a directory, a glob pattern or a [`Source`].
    pub fn read(source: impl Into<Source>) -> Self {
        Self {
            source: source.into(),
            settings: Settings::default(),
            stages: Vec::new(),
            own_operators: 0,
            has_stage_before_sampler: false,
        }
    }

    /// Replaces the columns, row for row. Draw random numbers from [`Samples::rngs`].
    pub fn map(self, map: impl Fn(&Samples) -> Result<RecordBatch> + Send + Sync + 'static) -> Self {
        self.user_stage(UserStage::Map(Arc::new(map)))
    }

    /// Adds a [`map`](Self::map) that evaluation and prediction leave out. All other stages apply to them too.
    pub fn augment(self, map: impl Fn(&Samples) -> Result<RecordBatch> + Send + Sync + 'static) -> Self {
        self.map(
            move |samples| if samples.is_training() { map(samples) } else { Ok(samples.records().clone()) },
        )
    }

    /// Keeps the rows for which `keep` gives true. Batches stay full unless it comes after `batch`.
    pub fn filter(self, keep: impl Fn(&Samples) -> Result<BooleanArray> + Send + Sync + 'static) -> Self {
        self.user_stage(UserStage::Filter(Arc::new(keep)))
    }

    /// Replaces the rows by any number of new ones. `expand` gives their columns, and for each the
    /// row that it was made from; see [`Samples::derive`].
    pub fn flat_map(
        self,
        expand: impl Fn(&Samples) -> Result<(RecordBatch, Vec<usize>)> + Send + Sync + 'static,
    ) -> Self {
        self.user_stage(UserStage::FlatMap(Arc::new(expand)))
    }

    /// Learns statistics and vocabularies from the training rows that reach this point, in one pass
    /// before the first step, and then changes the columns as `fit` says.
    ///
    /// What is learnt is the same on any workers, and is saved with the model. So a resume, an
    /// evaluation, a prediction and a run with `--init-weights` use it again; but see
    /// [`Trainer::refit`](crate::Trainer::refit).
    pub fn fit(mut self, fit: Fit) -> Self {
        self.stages.push(Stage::Fit(Arc::new(fit)));
        self
    }

    /// Decodes a column of PNG, JPEG, WebP or BMP to bytes of the shape `[channels, height, width]`, on all cores. One that
    /// cannot be decoded is a [bad row](Source::skip_bad_rows).
    ///
    /// The shuffle comes first, so call [`shuffle_buffer`](Self::shuffle_buffer) before this if at all.
    /// A column of numbers stays as it is, so that one program can take both, unless `pixels` has a crop or a random transform.
    pub fn decode_images(self, column: &str, pixels: Pixels) -> Self {
        let column = column.to_owned();
        self.shuffled().stage(Box::new(move |stream, flow| decode_images(stream, flow, &column, pixels)))
    }

    /// Tokenizes a column of texts, or two as pairs. It adds `input_ids` and `token_type_ids`, which are lists for
    /// [`Samples::padded`]. A column may hold lists of words instead, and `word_ids` then gives each token's word,
    /// or -1 for a special token. A null is a [bad row](Source::skip_bad_rows).
    ///
    /// It runs on all cores. Before the shuffle, its tokens are [cached](Source::cache_bytes) for later epochs. A resume
    /// or an evaluation says so if it has another tokenizer than the run.
    ///
    /// ```
    /// use epochflow::data::{Tokenizer, TooLong};
    /// use epochflow::prelude::*;
    /// # let folder = "tests/fixtures/imported-1";
    ///
    /// let tokenizer = Tokenizer::load(folder)?.max_length(128, TooLong::Truncate);
    /// let pairs = Pipeline::read("pairs.csv").tokenize(&tokenizer, ["premise", "hypothesis"]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn tokenize(
        mut self,
        tokenizer: &Tokenizer,
        columns: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.settings.tokenizer = Some(format!("{tokenizer:?}"));
        self.settings.own.insert("the tokenizer".to_owned(), tokenizer.describe_file());
        let tokenizer = tokenizer.clone();
        let columns: Vec<String> = columns.into_iter().map(Into::into).collect();
        self.source.tokenized_columns.extend(columns.iter().cloned());
        self.stage(Box::new(move |stream, flow| stream.tokenize_samples(flow, &tokenizer, &columns)))
    }

    /// Replaces the documents by sequences of a fixed length, in which every token is a target exactly once. It must
    /// come before the shuffle. From here on a row is a sequence, and the audit counts tokens too.
    ///
    /// A model takes the sequences with [`Samples::packed`]. Their columns are `input_ids`, `labels`, `documents`
    /// and any `loss_mask`. A later stage may change the inputs, but not the labels or the documents.
    ///
    /// ```
    /// use epochflow::data::{Packing, Tokenizer};
    /// use epochflow::prelude::*;
    /// # let folder = "tests/fixtures/imported-1";
    /// # let end_token = 3;
    ///
    /// let tokenizer = Tokenizer::load(folder)?.without_special_tokens();
    /// let sequences = Pipeline::read(Source::files(["books"]).documents("text"))
    ///     .tokenize(&tokenizer, ["text"])
    ///     .pack(Packing::new("input_ids", 1024, end_token))
    ///     .batch(64);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn pack(mut self, packing: Packing) -> Self {
        self.settings.packing = Some(packing);
        self.stages.push(Stage::Pack);
        self
    }

    /// Draws each epoch's rows by weight, instead of taking each once. It acts on the source's rows, so it must come
    /// before any stage. Evaluation takes every row once.
    ///
    /// An epoch has exactly the sampler's number of draws, and the audit checks them. A row that is drawn again gets
    /// a new id, and so other random numbers.
    pub fn sampler(mut self, sampler: Sampler) -> Self {
        self.settings.sampler = Some(sampler);
        self.has_stage_before_sampler = !self.stages.is_empty();
        self
    }

    /// Adds a column `name` of `f32`, with what the model has last [reported](crate::nn::MicroBatch::report) under that
    /// name for each sample's source row, in an earlier epoch. Several reports of one epoch give their mean. It is
    /// null for a row with none, and outside training.
    ///
    /// An epoch's rows wait here until the epoch before has been trained. The stages before this one run ahead.
    pub fn feedback_column(self, name: &str) -> Self {
        let name = name.to_owned();
        self.stage(Box::new(move |stream, flow| stream.feedback_column(flow, &name)))
    }

    /// Adds the columns of a second table to each sample, by key, in evaluations too. The table is held in memory,
    /// divided among the processes if it is large. A resume refuses a table that has changed.
    ///
    /// Since a join makes rows larger, the shuffle comes before it unless you [place](Self::shuffle_buffer) that or
    /// [`pack`](Self::pack) later.
    pub fn join(mut self, table: Join) -> Self {
        self.stages.push(Stage::Join(Box::new(table)));
        self
    }

    /// Adds Timely operators of your own. `wire` is called on each worker for each pass that is built: a
    /// phase's training, the fit pass, and every evaluation. Those share no state.
    ///
    /// They must emit at their input's time, let go of a time once the frontier has passed it, declare
    /// dropped and added rows to [`Flow::ledger`], and keep what outlives a time in [`Flow::state`].
    pub fn operator(
        mut self,
        wire: impl for<'scope> Fn(SampleStream<'scope>, &Flow<'scope>) -> SampleStream<'scope>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        let number = self.own_operators;
        self.own_operators += 1;
        self.stage(Box::new(move |stream, flow| watched(stream, flow, number, |stream| wire(stream, flow))))
    }

    fn user_stage(self, stage: UserStage) -> Self {
        self.stage(Box::new(move |stream, flow| stage.wire(stream, flow)))
    }

    /// Reads these columns as text wherever they hold single values.
    pub(crate) fn with_code_columns(mut self, columns: impl Iterator<Item = String>) -> Self {
        self.source.code_columns.extend(columns);
        self
    }

    fn stage(mut self, wire: Box<Operator>) -> Self {
        self.stages.push(Stage::Operator(wire));
        self
    }

    /// Shuffles here, `rows` at a time over all workers, differently in each epoch. A buffer as
    /// large as the data is a uniform shuffle, and 0 keeps file order.
    ///
    /// Without this call the shuffle comes just before `batch` or the first join, with a buffer of the whole data or
    /// of 256 MiB, whichever is less. Up to two buffers are in memory at once.
    ///
    /// After [`pack`](Self::pack), a buffer holds the sequences of `rows × length` bytes of the data, and by default
    /// of 16 MiB, or more if the blocks are large.
    pub fn shuffle_buffer(mut self, rows: u64) -> Self {
        self.settings.shuffle_buffer = Some(rows);
        self.stages.push(Stage::ShuffleBuffer);
        self
    }

    /// Cuts batches of `rows` here, over all workers. Only an epoch's last batch is short.
    ///
    /// Without this call, batches of 32 are cut after the last stage.
    pub fn batch(mut self, rows: u64) -> Self {
        self.settings.batch_size = rows;
        self = self.shuffled();
        self.stages.push(Stage::Batch);
        self
    }

    /// Cuts batches by a budget instead: each has as many rows as fit in `tokens` items of a column of lists, over all
    /// workers. Padding does not count. A row that exceeds the budget is a batch by itself.
    #[doc(alias("max_tokens", "dynamic_batching"))]
    pub fn batch_tokens(mut self, column: &str, tokens: u64) -> Self {
        self.settings.batch_tokens = Some((column.to_owned(), tokens));
        self.batched()
    }

    /// Sorts each batch by the length of a column of lists before it is cut into micro-batches, so that little padding
    /// is computed. The batches and the update stay the same. Predictions are not sorted.
    #[doc(alias("group_by_length", "bucket_by_sequence_length"))]
    pub fn micro_batches_by_length(mut self, column: &str) -> Self {
        self.settings.micro_batches_by_length = Some(column.to_owned());
        self
    }

    fn shuffled(mut self) -> Self {
        if !self.stages.iter().any(|stage| matches!(stage, Stage::ShuffleBuffer)) {
            let earliest = self.pack_stage().unwrap_or(0);
            let join = (earliest..self.stages.len()).find(|&at| matches!(self.stages[at], Stage::Join(_)));
            self.stages.insert(join.unwrap_or(self.stages.len()), Stage::ShuffleBuffer);
        }
        self
    }

    pub(in crate::run) fn batched(self) -> Self {
        let rows = self.settings.batch_size;
        if self.stages.iter().any(|stage| matches!(stage, Stage::Batch)) { self } else { self.batch(rows) }
    }

    /// Returns the index of `pack` among the stages.
    pub(in crate::run) fn pack_stage(&self) -> Option<usize> {
        self.stages.iter().position(|stage| matches!(stage, Stage::Pack))
    }

    /// Returns each fit with its index among the stages.
    pub(in crate::run) fn fits(&self) -> impl Iterator<Item = (usize, &Arc<Fit>)> {
        self.stages
            .iter()
            .enumerate()
            .filter_map(|(at, stage)| if let Stage::Fit(fit) = stage { Some((at, fit)) } else { None })
    }

    pub(in crate::run) fn joins(&self) -> impl Iterator<Item = &Join> {
        self.stages
            .iter()
            .filter_map(|stage| if let Stage::Join(join) = stage { Some(&**join) } else { None })
    }

    /// With `until`, only the stages before that index are wired, and no batches are cut.
    pub(in crate::run) fn wire<'scope>(
        &self,
        flow: &Flow<'scope>,
        until: Option<usize>,
    ) -> SampleStream<'scope> {
        self.stages.iter().take(until.unwrap_or(usize::MAX)).fold(flow.partition(), |stream, stage| {
            match stage {
                Stage::Pack => stream.pack(flow),
                Stage::ShuffleBuffer => stream.shuffle_buffer(flow),
                Stage::Batch if until.is_none() => stream.batch(flow),
                Stage::Batch => stream,
                Stage::Join(table) => stream.join_samples(flow, table),
                Stage::Fit(fit) => apply_fit(stream, flow, fit.clone()),
                Stage::Operator(wire) => wire(stream, flow),
            }
        })
    }
}
