//! The flags that all pipelines share.

use std::path::PathBuf;

use clap::Args;

use super::reading::Reading;
use crate::cluster::parse_arguments;
use crate::nn::BatchNormMode;
use crate::run::callbacks::Goal;
use crate::{Cluster, DeviceKind, Precision, Result, WireFormat};

/// The command line that every pipeline shares. A flag that is given overrides the program's setting.
///
/// Use [`from_args`](Self::from_args), or flatten it into your own arguments. If one of those has the
/// name of one of these, the program ends with an error; but a shared flag that a later release adds
/// gives way to yours.
///
/// ```
/// use epochflow::Flags;
///
/// #[derive(clap::Parser)]
/// struct Arguments {
///     #[arg(long, default_value_t = 128)]
///     hidden: i64,
///     #[command(flatten)]
///     flags: Flags,
/// }
///
/// let arguments: Arguments = clap::Parser::parse_from(["train", "--hidden", "64", "-w", "2", "--lr", "0.1"]);
/// assert_eq!((arguments.hidden, arguments.flags.lr), (64, Some(0.1)));
/// ```
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None, next_help_heading = "Training", allow_negative_numbers = true)]
#[non_exhaustive]
pub struct Flags {
    /// Files, directories, globs or URLs to train on
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub train: Vec<PathBuf>,

    /// Files, directories, globs or URLs to evaluate on
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub eval: Vec<PathBuf>,

    /// More data to evaluate on, reported apart under each name
    #[arg(id = "epochflow.eval-set", long = "eval-set", value_name = "NAME=PATH", num_args = 1.., value_parser = named_path)]
    pub eval_set: Vec<(String, PathBuf)>,

    /// Data to evaluate on once, when training has ended
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub test: Vec<PathBuf>,

    /// Evaluate on about this share of the training data, and train on the rest; 0 for none
    #[arg(long, value_name = "FRACTION", conflicts_with = "eval")]
    pub validation_split: Option<f64>,

    /// Evaluate every so many steps
    #[arg(long, value_name = "STEPS")]
    pub eval_every: Option<u64>,

    /// Evaluate every so many epochs, fractions included; by default every one
    #[arg(long, value_name = "EPOCHS")]
    pub eval_every_epochs: Option<f64>,

    /// Rows in a batch outside training, over all workers
    #[arg(long, value_name = "N")]
    pub eval_batch_size: Option<u64>,

    /// Evaluate or predict only the first so many batches
    #[arg(long, value_name = "N")]
    pub eval_batches: Option<u64>,

    /// Do not train: score the run directory's model on --eval
    #[arg(long, conflicts_with = "predict")]
    pub evaluate: bool,

    /// Do not train: write the model's predictions for --eval
    #[arg(long)]
    pub predict: bool,

    /// Columns of the data to write beside the predictions
    #[arg(long, value_name = "COLUMNS", num_args = 1.., requires = "predict")]
    pub keys: Vec<String>,

    /// Let new predictions take the place of earlier ones, once they are whole
    #[arg(long, requires = "predict")]
    pub replace_predictions: bool,

    /// Passes over the data
    #[arg(long, value_name = "N")]
    pub epochs: Option<u64>,

    /// Train for this many steps instead, over as many epochs as that takes
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    pub steps: Option<u64>,

    /// Stop once the run has taken this many steps; 0 saves the initial model
    #[arg(long, value_name = "N")]
    pub max_steps: Option<u64>,

    /// Decides the order of the samples, the initial weights and all other draws
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,

    /// The learning rate
    #[arg(long, value_name = "X")]
    pub lr: Option<f64>,

    /// Rows in a step, over all workers
    #[arg(long, value_name = "N")]
    pub batch_size: Option<u64>,

    /// Rows that are shuffled together, over all workers; 0 keeps file order
    #[arg(long, value_name = "ROWS")]
    pub shuffle_buffer: Option<u64>,

    /// Batches that are made ready ahead of the model; by default 3
    #[arg(long, value_name = "BATCHES")]
    pub prefetch: Option<u64>,

    /// Parts of a batch; fixes the arithmetic at any worker count
    #[arg(long, value_name = "N")]
    pub micro_batches: Option<u64>,

    /// Threads for each worker's kernels; by default its share of the cores, or 1 with --micro-batches
    #[arg(long, value_name = "N")]
    pub threads_per_worker: Option<usize>,

    /// What the workers compute on; by default the CPU
    #[arg(long, value_enum, hide_possible_values = true, value_name = "cpu|cuda")]
    pub device: Option<DeviceKind>,

    /// The numbers in products and convolutions; by default f32. Weights stay in f32
    #[arg(long, value_enum, hide_possible_values = true, value_name = "f32|tf32|bf16|f16")]
    pub precision: Option<Precision>,

    /// How gradients and updates travel between processes; by default f32
    #[arg(
        id = "epochflow.wire",
        long = "wire",
        value_enum,
        hide_possible_values = true,
        value_name = "f32|bf16"
    )]
    pub wire: Option<WireFormat>,

    /// Hold only this process's rows of each embedding table, and fetch the others as needed
    #[arg(id = "epochflow.shard-tables", long = "shard-tables")]
    pub shard_tables: bool,

    /// Normalise in every BatchNorm layer by the whole batch, by each micro-batch, or by the running statistics
    #[arg(
        id = "epochflow.batch-norm",
        long = "batch-norm",
        value_enum,
        hide_possible_values = true,
        value_name = "global|local|frozen"
    )]
    pub batch_norm: Option<BatchNormMode>,

    /// Log the norms of each parameter's gradient and weights every so many steps
    #[arg(id = "epochflow.log-norms", long = "log-norms", value_name = "STEPS")]
    pub log_norms: Option<u64>,

    /// A safetensors file, an index of shards or a folder with either, to start from; matched by name
    #[arg(long, value_name = "FILE")]
    pub init_weights: Option<PathBuf>,

    /// Tensors to start afresh instead of taking them from that file
    #[arg(long, value_name = "PATTERN", num_args = 1..)]
    pub new_weights: Vec<String>,

    /// Replace the first FROM in each of that file's names by TO; an empty FROM adds a prefix
    #[arg(id = "epochflow.rename-weights", long = "rename-weights", value_name = "FROM=TO", num_args = 1.., value_parser = renaming)]
    pub rename_weights: Vec<(String, String)>,

    /// Matrices that the file holds transposed, by their names in the model
    #[arg(id = "epochflow.transpose-weights", long = "transpose-weights", value_name = "PATTERN", num_args = 1..)]
    pub transpose_weights: Vec<String>,

    /// Columns whose vocabulary or statistics to learn afresh instead of taking them from that file
    #[arg(long, value_name = "COLUMNS", num_args = 1..)]
    pub refit: Vec<String>,

    /// The run directory, for the logs, the checkpoints and the model
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,

    /// Go on from the run directory's newest checkpoint, or start afresh if it has none
    #[arg(long)]
    pub resume: bool,

    /// Save a checkpoint every so many steps, besides at each epoch's end
    #[arg(long, value_name = "STEPS")]
    pub checkpoint_every: Option<u64>,

    /// Save a checkpoint when the last is this old
    #[arg(long, value_name = "MINUTES")]
    pub checkpoint_minutes: Option<f64>,

    /// Also keep the checkpoints and the logs at this s3://, gs:// or az:// URL, and resume from there
    #[arg(long, value_name = "URL")]
    pub checkpoint_store: Option<String>,

    /// How many of the newest checkpoints to keep
    #[arg(long, value_name = "N")]
    pub keep_checkpoints: Option<usize>,

    /// Also keep the checkpoint with the best evaluation, by a goal such as min:loss or max:accuracy
    #[arg(long, value_name = "GOAL")]
    pub keep_best: Option<Goal>,

    /// Stop when this goal has not improved for --patience evaluations, and end with the best weights
    #[arg(long, value_name = "GOAL")]
    pub early_stop: Option<Goal>,

    /// How many evaluations --early-stop waits; by default 3
    #[arg(long, value_name = "N", requires = "early_stop")]
    pub patience: Option<u64>,

    /// Record which sample was in which step
    #[arg(long)]
    pub log_samples: bool,

    /// List the training files again before each epoch, and take in those added and removed
    #[arg(long)]
    pub follow_files: bool,

    /// How the files are read
    #[command(flatten)]
    pub reading: Reading,

    /// Where the workers are
    #[command(flatten)]
    pub cluster: Cluster,
}

fn renaming(text: &str) -> Result<(String, String), &'static str> {
    let (from, to) = text.split_once('=').ok_or("write FROM=TO, as in encoder.=backbone.")?;
    Ok((from.to_owned(), to.to_owned()))
}

fn named_path(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, path) = text.split_once('=').ok_or("write NAME=PATH, as in code=held-out/code.jsonl")?;
    Ok((name.to_owned(), path.into()))
}

impl Flags {
    /// Parses the program's command line, which must hold nothing else. `--help` prints and exits.
    pub fn from_args() -> Result<Self> {
        parse_arguments()
    }

    /// Returns false with `--evaluate` or `--predict`.
    pub fn trains(&self) -> bool {
        !self.evaluate && !self.predict
    }
}

impl From<Cluster> for Flags {
    fn from(cluster: Cluster) -> Self {
        Self {
            train: Vec::new(),
            eval: Vec::new(),
            eval_set: Vec::new(),
            test: Vec::new(),
            eval_batch_size: None,
            eval_batches: None,
            prefetch: None,
            validation_split: None,
            eval_every: None,
            eval_every_epochs: None,
            evaluate: false,
            predict: false,
            keys: Vec::new(),
            replace_predictions: false,
            epochs: None,
            steps: None,
            max_steps: None,
            seed: None,
            lr: None,
            batch_size: None,
            shuffle_buffer: None,
            micro_batches: None,
            threads_per_worker: None,
            device: None,
            precision: None,
            wire: None,
            shard_tables: false,
            init_weights: None,
            new_weights: Vec::new(),
            rename_weights: Vec::new(),
            transpose_weights: Vec::new(),
            batch_norm: None,
            log_norms: None,
            refit: Vec::new(),
            out: None,
            resume: false,
            checkpoint_every: None,
            checkpoint_minutes: None,
            keep_checkpoints: None,
            checkpoint_store: None,
            keep_best: None,
            early_stop: None,
            patience: None,
            log_samples: false,
            follow_files: false,
            reading: Reading::default(),
            cluster,
        }
    }
}
