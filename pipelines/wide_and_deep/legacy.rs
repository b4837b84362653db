//! The command line of NVIDIA's trainer, translated into epochflow's.

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::{ArgAction, Args, Command};
use epochflow::arrow::array::RecordBatch;
use epochflow::arrow::util::display::{ArrayFormatter, FormatOptions};
use epochflow::prelude::*;
use epochflow::reports::Report;
use epochflow::{DeviceKind, Precision};
use serde::Serialize;
use serde_json::{Value, json};

use crate::feature_file::Settings;
use crate::results::{Log, note};

/// Shared flags, and NVIDIA's names for them.
const ALIASES: [(&str, &str); 8] = [
    ("train", "train_data_pattern"),
    ("eval", "eval_data_pattern"),
    ("prebatch_size", "prebatch_size"),
    ("batch_size", "global_batch_size"),
    ("eval_batch_size", "eval_batch_size"),
    ("eval_batches", "eval_steps"),
    ("epochs", "num_epochs"),
    ("eval_every_epochs", "eval_epoch_interval"),
];

/// As with Python's argparse, a flag that is repeated takes its last value.
pub fn with_aliases(command: Command) -> Command {
    let add = |command: Command, (flag, alias): (&str, &'static str)| {
        command.mut_arg(flag, |flag| flag.visible_alias(alias).action(ArgAction::Set))
    };
    ALIASES.into_iter().fold(command, add).args_override_self(true)
}

#[derive(Args, Serialize)]
#[command(about = None, long_about = None, next_help_heading = "As in NVIDIA's trainer", rename_all = "snake_case")]
pub struct Legacy {
    /// --out with --resume
    #[arg(long, value_name = "DIR", conflicts_with = "out")]
    #[serde(skip)]
    model_dir: Option<PathBuf>,

    /// The shuffle buffer, from 0 to 1 times the batch
    #[arg(long, value_name = "FRACTION", conflicts_with = "shuffle_buffer")]
    shuffle_percentage: Option<f64>,

    /// --readers; -1 is the default
    #[arg(long, value_name = "N", conflicts_with = "readers")]
    reader_num_threads: Option<i64>,

    /// --prefetch; -1 is the default
    #[arg(long, value_name = "BATCHES", conflicts_with = "prefetch")]
    prefetch_buffer_size: Option<i64>,

    /// Print the groups of each micro-batch
    #[arg(long)]
    pub print_display_ids: bool,

    /// Only time some steps of a fresh model: of training, or with --evaluate or --predict of inference
    #[arg(long)]
    pub benchmark: bool,

    /// The first steps of the benchmark, which do not count
    #[arg(long, value_name = "N", default_value_t = 50)]
    benchmark_warmup_steps: u32,

    /// All steps of the benchmark
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub benchmark_steps: u32,

    /// Where args.json and the log go
    #[arg(long, value_name = "DIR")]
    #[serde(skip)]
    results_dir: Option<PathBuf>,

    /// The log, in dllogger's format; by default log.json
    #[arg(long, value_name = "NAME")]
    #[serde(skip)]
    log_filename: Option<PathBuf>,

    /// The same as --device cuda
    #[arg(long)]
    gpu: bool,
    /// The same as --precision f16
    #[arg(long)]
    amp: bool,
    #[arg(long, hide = true)]
    hvd: bool,
    #[arg(long, hide = true)]
    xla: bool,
    #[arg(long, hide = true)]
    training_set_size: Option<u64>,
    #[arg(long, hide = true)]
    transformed_metadata_path: Option<String>,
    #[arg(long, hide = true)]
    parser_num_threads: Option<i64>,
    #[arg(long, hide = true)]
    log_device_placement: bool,
    #[arg(long, hide = true)]
    submission: bool,
}

impl Legacy {
    /// Prints the notices, and notes the arguments. Only process 0 has a log.
    pub fn begin(&self, flags: &Flags, settings: &Settings) -> Result<Option<Log>> {
        if self.benchmark && self.benchmark_warmup_steps >= self.benchmark_steps {
            return Err(Error::user(
                "--benchmark_steps includes the warmup; make it more than --benchmark_warmup_steps",
            ));
        }
        if let Some(fraction) = self.shuffle_percentage.filter(|fraction| !(0.0..=1.0).contains(fraction)) {
            return Err(Error::user(format!(
                "--shuffle_percentage is {fraction}; choose from 0 to 1, or give --shuffle-buffer"
            )));
        }
        if flags.cluster.process_index() > 0 {
            return Ok(None);
        }
        let notices = [
            (self.hvd, "--hvd has no effect: -w and -n give the workers and the processes"),
            (self.xla, "--xla has no effect: there is no graph to compile"),
            (self.training_set_size.is_some(), "--training_set_size has no effect: the rows are counted"),
            (
                self.transformed_metadata_path.is_some(),
                "--transformed_metadata_path has no effect: --features describes the data",
            ),
            (self.parser_num_threads.is_some(), "--parser_num_threads has no effect: the readers parse"),
            (self.log_device_placement, "--log_device_placement has no effect: there is no graph to place"),
            (self.submission, "--submission has no effect: --predict writes the scores"),
            (
                self.benchmark && self.model_dir.is_some(),
                "--model_dir has no effect: a benchmark starts afresh and saves nothing",
            ),
        ];
        for (is_given, notice) in notices {
            if is_given {
                note(&format!("note: {notice}"));
            }
        }
        let beside_model = || self.model_dir.as_deref().or(flags.out.as_deref()).unwrap_or(Path::new("."));
        let directory = self.results_dir.as_deref().or(self.log_filename.as_ref().map(|_| beside_model()));
        let name = self.log_filename.as_deref().unwrap_or(Path::new("log.json"));
        if directory.is_none() && !self.benchmark {
            return Ok(None);
        }
        Log::open(directory, name, &self.arguments(flags, settings, name)).map(Some)
    }

    /// Turns these flags into shared ones.
    pub fn apply_to(&self, flags: &mut Flags, settings: &Settings) {
        let buffer = self
            .shuffle_percentage
            .map(|fraction| (fraction * settings.global_batch_size as f64).ceil() as u64);
        flags.device = flags.device.or(self.gpu.then_some(DeviceKind::Cuda));
        flags.precision = flags.precision.or(self.amp.then_some(Precision::F16));
        flags.shuffle_buffer = buffer.or(flags.shuffle_buffer);
        flags.reading.readers =
            self.reader_num_threads.and_then(|threads| threads.try_into().ok()).or(flags.reading.readers);
        flags.prefetch =
            self.prefetch_buffer_size.and_then(|batches| batches.try_into().ok()).or(flags.prefetch);
        if self.benchmark && !flags.trains() {
            // A batch is timed up to the start of the next, so one more is needed.
            flags.max_steps = Some(0);
            flags.eval_batches = Some(u64::from(self.benchmark_steps) + 1);
            flags.evaluate = false;
            flags.predict = false;
            flags.out = None;
            flags.train = flags.eval.clone();
        } else if self.benchmark {
            flags.steps = Some(self.benchmark_steps.into());
            flags.epochs = None;
            flags.eval_every_epochs = None;
            flags.eval.clear();
        } else if let Some(run) = &self.model_dir {
            flags.out = Some(run.clone());
            flags.resume = true;
            flags.replace_predictions = true;
        }
    }

    /// Logs the summary, under NVIDIA's keys. `rates` are a benchmark's, and `infers` says that nothing was
    /// trained.
    pub fn finish(&self, log: &mut Log, report: &Report, rates: &[f64], infers: bool) -> Result<()> {
        if self.benchmark {
            let warmup = self.benchmark_warmup_steps as usize;
            let counted = rates.get(warmup..).filter(|counted| !counted.is_empty()).ok_or_else(|| {
                Error::user(format!(
                    "the data ended after {} steps; lower --benchmark_warmup_steps or the batch",
                    rates.len()
                ))
            })?;
            if rates.len() < self.benchmark_steps as usize {
                note(&format!("warning: the data ended early, so only {} steps count", counted.len()));
            }
            (warmup..).zip(counted).for_each(|(step, &rate)| log.log(&[0, step], &[("samplesps", rate)]));
            let key = if infers { "infer_throughput" } else { "train_throughput" };
            log.log(&[], &[(key, counted.iter().sum::<f64>() / counted.len() as f64)]);
            return log.save();
        }
        let Some(last) = report.evaluations.last() else { return log.save() };
        let maps = [("map", "map_infer"), ("map_with_leak", "map_with_leak_infer")];
        let maps = maps
            .into_iter()
            .filter_map(|(name, key)| Some((if infers { key } else { name }, last.metric(name)?)));
        let others = ["auc", "accuracy"].into_iter().filter_map(|name| Some((name, last.metric(name)?)));
        log.log(&[], &maps.chain(others).chain([("loss", last.loss)]).collect::<Vec<_>>());
        log.save()
    }

    fn arguments(&self, flags: &Flags, settings: &Settings, log_filename: &Path) -> Value {
        // A URL over HTTP may hold a password or a signature.
        let shown = |path: &PathBuf| {
            Some(path.to_string_lossy().into_owned())
                .filter(|text| !text.starts_with("http") || !text.contains("://"))
        };
        let shared = json!({
            "train_data_pattern": flags.train.iter().map(shown).collect::<Vec<_>>(),
            "eval_data_pattern": flags.eval.iter().map(shown).collect::<Vec<_>>(),
            "model_dir": self.model_dir.as_ref().or(flags.out.as_ref()).and_then(shown),
            "results_dir": self.results_dir.as_ref().and_then(shown),
            "log_filename": log_filename.to_string_lossy(),
            "prebatch_size": flags.reading.prebatch_size,
            "eval_steps": flags.eval_batches,
            "evaluate": flags.evaluate,
            "predict": flags.predict,
        });
        let parts = [shared, json!(settings), json!(self)];
        Value::Object(parts.iter().flat_map(Value::as_object).flat_map(Clone::clone).collect())
    }
}

pub fn print_groups(samples: &Samples, column: &str) -> Result<RecordBatch> {
    let groups = ArrayFormatter::try_new(samples.column(column)?, &FormatOptions::new())?;
    let shown: Vec<_> =
        (0..samples.len()).map(|row| groups.value(row).to_string().escape_debug().to_string()).collect();
    // A closed standard output is no error.
    let _ = writeln!(std::io::stdout(), "display_id: [{}]", shown.join(" "));
    Ok(samples.records().clone())
}
