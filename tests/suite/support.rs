//! Data, models and clusters for tests that run inside the test process.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::TcpListener;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use epochflow::Trainer;
use epochflow::arrow::array::{ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch};
use epochflow::arrow::datatypes::Int64Type;
use epochflow::arrow::util::display::{ArrayFormatter, FormatOptions};
use epochflow::nn::Weights;
use epochflow::optim::{Optimizer, Update};
use epochflow::prelude::*;
use epochflow::reports::Report;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;

pub const DEADLINE: Duration = Duration::from_secs(180);

/// Fails the test, rather than hang it, if `work` does not end.
pub fn in_time<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(work()));
    receiver.recv_timeout(DEADLINE).expect("the run hung or panicked")
}

pub fn run(trainer: Trainer, workers: usize) -> Result<Report> {
    in_time(move || trainer.quiet().run(Cluster::workers(workers)))
}

/// Runs a cluster over loopback TCP, with a thread of this process standing for each process.
pub fn run_over_tcp(
    processes: usize,
    workers: usize,
    trainer: impl Fn(usize) -> Trainer,
) -> Vec<Result<Report>> {
    let addresses = free_addresses(processes);
    let start = |index| {
        let trainer = trainer(index).quiet();
        let cluster = Cluster::workers(workers).process(index, &addresses);
        thread::spawn(move || trainer.run(cluster))
    };
    let threads: Vec<_> = (0..processes).map(start).collect();
    in_time(move || threads.into_iter().map(|thread| thread.join().unwrap()).collect())
}

/// Ports below the range that the system hands out, so that no other test's connection takes one.
pub fn free_addresses(count: usize) -> Vec<String> {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidates = (0..10_000).map(|_| {
        let offset = (std::process::id() * 211 + NEXT.fetch_add(1, Ordering::Relaxed)) % 10_000;
        format!("127.0.0.1:{}", 20_000 + offset)
    });
    candidates.filter(|address| TcpListener::bind(address).is_ok()).take(count).collect()
}

pub fn table(columns: impl IntoIterator<Item = (impl AsRef<str>, ArrayRef)>) -> RecordBatch {
    RecordBatch::try_from_iter(columns).unwrap()
}

/// One column, `value`.
pub fn numbers(values: impl IntoIterator<Item = i64>) -> RecordBatch {
    table([("value", Arc::new(Int64Array::from_iter_values(values)) as ArrayRef)])
}

pub fn counting(rows: i64) -> Pipeline {
    Pipeline::read(Source::batches([numbers(0..rows)]))
}

pub fn write_parquet(path: &Path, records: &RecordBatch, group_rows: usize) {
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(group_rows)).build();
    let mut writer =
        ArrowWriter::try_new(File::create(path).unwrap(), records.schema(), Some(properties)).unwrap();
    writer.write(records).unwrap();
    writer.close().unwrap();
}

/// Files of these sizes whose `value` counts up through all of them, and so equals the sample id.
pub fn counting_files(sizes: &[i64], group_rows: usize) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let mut first = 0;
    for (index, size) in sizes.iter().enumerate() {
        write_parquet(
            &directory.path().join(format!("{index:03}.parquet")),
            &numbers(first..first + size),
            group_rows,
        );
        first += size;
    }
    directory
}

pub fn values(samples: &Samples) -> &[i64] {
    samples.column("value").unwrap().as_primitive::<Int64Type>().values()
}

pub fn mask(samples: &Samples, keep: impl Fn(i64) -> bool) -> BooleanArray {
    values(samples).iter().map(|&value| Some(keep(value))).collect()
}

/// What a model was given: the `value`s of every micro-batch, by epoch and step.
#[derive(Clone, Default)]
pub struct Witness(Arc<Mutex<BTreeMap<(u64, u64), MicroBatches>>>);

type MicroBatches = Vec<Vec<i64>>;
pub type Steps = Vec<(u64, Vec<i64>)>;

impl Witness {
    pub fn model(&self) -> impl Fn(&Vars) -> Result<Box<Closure>> + Send + Sync + use<> {
        let witness = self.clone();
        move |vars| {
            let witness = witness.clone();
            let guess = vars.parameter("guess", &[1], Init::Normal(1.0));
            Ok(Box::new(move |batch: &MicroBatch| {
                let mut seen = witness.0.lock().unwrap();
                seen.entry((batch.epoch(), batch.step())).or_default().push(values(batch).to_vec());
                Loss::per_row(&(batch.floats("value", 1)?.sin() - &guess).square())
            }))
        }
    }

    pub fn train(&self, pipeline: Pipeline) -> Trainer {
        pipeline.train(self.model(), Sgd::new(0.1))
    }

    pub fn micro_batches(&self) -> Vec<MicroBatches> {
        self.0.lock().unwrap().values().cloned().collect()
    }

    /// Each step's epoch and its sorted values.
    pub fn steps(&self) -> Steps {
        self.0.lock().unwrap().iter().map(|((epoch, _), parts)| (*epoch, sorted(parts.concat()))).collect()
    }

    /// An epoch's values, step by step.
    pub fn epoch(&self, epoch: u64) -> Vec<i64> {
        self.steps().into_iter().filter(|step| step.0 == epoch).flat_map(|step| step.1).collect()
    }
}

/// What a model is given in one epoch, in file order, and the report.
pub fn collect(pipeline: Pipeline, workers: usize) -> Result<(Samples, Report)> {
    let seen = Arc::new(Mutex::new(None));
    let shared = seen.clone();
    let model = move |vars: &Vars| {
        let seen = shared.clone();
        let weight = vars.parameter("weight", &[], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| {
            *seen.lock().unwrap() = Some(Samples::clone(batch));
            Loss::global(&weight)
        })
    };
    let mut flags = Flags::from(Cluster::workers(workers));
    flags.shuffle_buffer = Some(0);
    flags.batch_size = Some(1 << 30);
    flags.micro_batches = Some(1);
    let report = in_time(move || pipeline.train(model, Sgd::new(0.0)).quiet().run(flags))?;
    Ok((seen.lock().unwrap().take().expect("there are rows"), report))
}

/// Each row as text.
pub fn rows_of(source: impl Into<Source>) -> Result<Vec<String>> {
    let records = collect(Pipeline::read(source), 2)?.0.records().clone();
    let options = FormatOptions::new().with_null("null");
    let columns: Vec<_> =
        records.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
    let row = |row| columns.iter().map(|column| column.value(row).to_string()).collect::<Vec<_>>().join("|");
    Ok((0..records.num_rows()).map(row).collect())
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CHECKOUT")).join("tests/fixtures").join(name)
}

pub type Closure = dyn Fn(&MicroBatch) -> Result<Loss> + Send;

pub fn sorted(mut values: Vec<i64>) -> Vec<i64> {
    values.sort_unstable();
    values
}

pub fn all(range: Range<i64>) -> Vec<i64> {
    range.collect()
}

pub fn bytes(weights: &Weights) -> Vec<u8> {
    let directory = tempfile::tempdir().unwrap();
    weights.save(directory.path().join("model")).unwrap();
    std::fs::read(directory.path().join("model")).unwrap()
}

#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f64, what: &str) {
    assert_eq!(found.size(), expected.size(), "{what}");
    let error = (found - expected).abs().max().double_value(&[]);
    assert!(error <= tolerance, "{what} is off by {error}");
}

#[track_caller]
pub fn assert_says(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

/// Replaces each weight by its gradient, so that a test can read that exactly.
#[derive(Debug)]
pub struct KeepGradient;

impl Optimizer for KeepGradient {
    fn learning_rate(&self) -> f64 {
        1.0
    }

    fn update(&self, update: Update) {
        update.weights.copy_from_slice(update.gradient);
    }
}

/// Tensors whose first dimension is indexed by a sample's `value`.
pub struct Rows(Vec<(String, Tensor)>);

impl Rows {
    pub fn read(path: &Path) -> Self {
        Self(Tensor::read_safetensors(path).unwrap())
    }

    pub fn of(&self, batch: &MicroBatch) -> BTreeMap<String, Tensor> {
        let rows = Tensor::from_slice(values(batch));
        let tensors =
            self.0.iter().filter(|(_, all)| all.dim() > 0 && all.size()[0] > rows.max().int64_value(&[]));
        tensors.map(|(name, all)| (name.clone(), all.index_select(0, &rows).to(batch.device()))).collect()
    }
}

#[track_caller]
pub fn assert_warns(report: &Report, parts: &[&str]) {
    assert_eq!(report.warnings.len(), 1, "{:?}", report.warnings);
    assert_says(&report.warnings[0], parts);
}

/// What a run would warn of as it opens the source, a line each.
pub fn warnings_of(source: impl Into<Source>) -> String {
    epochflow::operators::Plan::new(source).unwrap().warnings().join("\n")
}

/// Checks that a run ends with the same bytes on one worker, on three and on two processes, and when it is stopped
/// after every step and resumed on another count. Returns the report of the run on one worker.
pub fn assert_same_and_resumable(trainer: impl Fn() -> Trainer) -> Report {
    let whole = run(trainer(), 1).unwrap();
    let expected = bytes(&whole.weights);
    assert!(bytes(&run(trainer(), 3).unwrap().weights) == expected, "three workers differ");
    for report in run_over_tcp(2, 1, |_| trainer()) {
        assert!(bytes(&report.unwrap().weights) == expected, "two processes differ");
    }

    let out = tempfile::tempdir().unwrap();
    let mut rows = BTreeMap::new();
    for steps in 1..=whole.steps + 1 {
        let resumed = || trainer().max_steps(steps).out(out.path()).resume();
        let report = match steps % 4 {
            0 => run_over_tcp(
                2,
                2,
                |process| if process == 0 { resumed() } else { trainer().max_steps(steps) },
            )
            .remove(0),
            workers => run(resumed(), workers as usize),
        };
        let report = report.unwrap_or_else(|error| panic!("up to step {steps}: {error}"));
        assert!(
            report.warnings.iter().all(|warning| whole.warnings.contains(warning)),
            "{:?}",
            report.warnings
        );
        rows.extend(report.epochs.iter().map(|epoch| (epoch.epoch, epoch.audit.clone())));
        assert!(steps < whole.steps || bytes(&report.weights) == expected, "the resumed run differs");
    }
    assert_eq!(rows, whole.epochs.iter().map(|epoch| (epoch.epoch, epoch.audit.clone())).collect());
    whole
}
