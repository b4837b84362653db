//! Real processes for tests: the built programs, and copies of the test binary itself.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use epochflow::arrow::array::AsArray;
use epochflow::arrow::datatypes::UInt64Type;
use epochflow::prelude::*;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{DEADLINE, free_addresses};

pub const WIDE_AND_DEEP: &str = concat!(env!("PROGRAMS"), "/wide_and_deep");
pub const RIVER: &str = concat!(env!("PROGRAMS"), "/river");
pub const FINETUNE: &str = concat!(env!("PROGRAMS"), "/finetune");
pub const GPT: &str = concat!(env!("PROGRAMS"), "/gpt");
pub const RESNET: &str = concat!(env!("PROGRAMS"), "/resnet");
pub const CHECKOUT: &str = env!("CHECKOUT");

/// A child that is killed when the test lets go of it.
pub struct Running {
    pub child: Child,
    output: TempDir,
}

#[derive(Debug)]
pub struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = tempfile::tempdir().unwrap();
        let file = |name| File::create(output.path().join(name)).unwrap();
        let child = command.stdout(file("out")).stderr(file("err")).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("{command:?}: {error}; run `make test`")), output }
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.output.path().join("err")).unwrap()
    }

    pub fn signal(&self, name: &str) {
        let command = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }

    pub fn wait(mut self) -> Ended {
        wait_until(|| self.child.try_wait().unwrap().is_some());
        let read = |name| fs::read_to_string(self.output.path().join(name)).unwrap();
        Ended { status: self.child.wait().unwrap().code(), stdout: read("out"), stderr: read("err") }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{self:?}");
        self
    }

    /// The output is one message, which holds all of `parts`.
    #[track_caller]
    pub fn failed(self, status: i32, parts: &[&str]) {
        let message = self
            .stderr
            .lines()
            .skip_while(|line| {
                ["epoch ", "resuming ", "after ", "note: ", "warning: worker "]
                    .iter()
                    .any(|start| line.starts_with(start))
            })
            .collect::<Vec<_>>();
        assert_eq!((self.status, message.len()), (Some(status), 1), "{self:?}");
        crate::support::assert_says(message[0], parts);
    }
}

pub fn wait_until(mut done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !done() {
        assert!(started.elapsed() < DEADLINE, "the deadline passed");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A directory to run the programs in, whose `run` is their run directory.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The autoencoder, with no variable set.
    pub fn start(&self, arguments: &str) -> Running {
        self.launch(concat!(env!("PROGRAMS"), "/autoencoder"), arguments)
    }

    pub fn tool(&self, arguments: &str) -> Ended {
        self.launch(concat!(env!("PROGRAMS"), "/epochflow"), arguments).wait()
    }

    /// Copies a fixture, which may be a folder, under its own name.
    pub fn copy(&self, fixture: &Path) {
        Running::start(Command::new("cp").arg("-r").arg(fixture).arg(self.0.path())).wait().succeeded();
    }

    /// Runs a task of `vision.py` on this directory.
    pub fn vision(&self, task: &str, words: &[&str]) -> Value {
        let words = words.iter().map(Path::new);
        python("vision.py", &[task.as_ref(), self.0.path()].into_iter().chain(words).collect::<Vec<_>>())
    }

    /// Also makes the directories above it.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, content)).unwrap();
        path
    }

    pub fn classifier(&self, arguments: &str) -> Ended {
        self.launch(concat!(env!("PROGRAMS"), "/classifier"), arguments).wait()
    }

    /// Runs any program in so many processes, and gives process 0's end.
    pub fn run(&self, program: &str, processes: usize, arguments: &str) -> Ended {
        let hosts = if processes > 1 { self.hosts(processes) } else { String::new() };
        let all: Vec<_> = (0..processes)
            .map(|index| self.launch(program, &format!("{arguments} {hosts} -p {index}")))
            .collect();
        all.into_iter().map(Running::wait).collect::<Vec<_>>().swap_remove(0)
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// The autoencoder, at the end of a shell command such as `ulimit -f 8; exec`.
    pub fn start_after(&self, arguments: &str, prepare: &str) -> Running {
        self.start_program_after(concat!(env!("PROGRAMS"), "/autoencoder"), arguments, prepare)
    }

    pub fn start_program_after(&self, program: &str, arguments: &str, prepare: &str) -> Running {
        let mut command = Command::new("bash");
        command.args(["-c", &format!(r#"{prepare} "$0" "$@""#), program]);
        Running::start(command.current_dir(self.0.path()).args(arguments.split_whitespace()))
    }

    pub fn launch(&self, program: &str, arguments: &str) -> Running {
        let mut command = Command::new(program);
        Running::start(command.env_clear().current_dir(self.0.path()).args(arguments.split_whitespace()))
    }

    /// The autoencoder, with only the variables in `NAME=VALUE` words.
    pub fn start_with(&self, variables: &str, arguments: &str) -> Running {
        let mut command = Command::new(concat!(env!("PROGRAMS"), "/autoencoder"));
        command.env_clear().envs(variables.split_whitespace().map(|word| word.split_once('=').unwrap()));
        Running::start(command.current_dir(self.0.path()).args(arguments.split_whitespace()))
    }

    pub fn autoencoder(&self, arguments: &str) -> Ended {
        self.start(arguments).wait()
    }

    /// Writes a hostfile, and gives the arguments that name it.
    pub fn hosts(&self, processes: usize) -> String {
        fs::write(self.path("hosts"), free_addresses(processes).join("\n")).unwrap();
        format!("-n {processes} -h hosts")
    }

    pub fn start_cluster(&self, processes: usize, arguments: &str) -> Vec<Running> {
        let hosts = self.hosts(processes);
        (0..processes).map(|index| self.start(&format!("{arguments} {hosts} -p {index}"))).collect()
    }

    pub fn train(&self, processes: usize, arguments: &str) {
        self.start_cluster(processes, arguments)
            .into_iter()
            .for_each(|process| drop(process.wait().succeeded()));
    }

    pub fn wait_for_a_step(&self, run: &str) {
        wait_until(|| fs::metadata(self.path(run).join("steps.jsonl")).is_ok_and(|about| about.len() > 0));
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    pub fn lines(&self, name: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(name)).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Each step's epoch, and the source rows of its samples in order.
    pub fn batches(&self, run: &str) -> Vec<(u64, Vec<i64>)> {
        let mut steps = BTreeMap::<_, (u64, Vec<i64>)>::new();
        for file in fs::read_dir(self.path(run).join("samples")).unwrap() {
            for records in
                ParquetRecordBatchReader::try_new(File::open(file.unwrap().path()).unwrap(), 4096).unwrap()
            {
                let records = records.unwrap();
                let [epochs, numbers, ids] =
                    ["epoch", "step", "sample_id"].map(|name| records[name].as_primitive::<UInt64Type>());
                let sources = records.column_by_name("source_rows").map(|lists| lists.as_list::<i32>());
                for row in 0..records.num_rows() {
                    let source = sources.map_or(ids.value(row), |lists| {
                        lists.value(row).as_primitive::<UInt64Type>().value(0)
                    });
                    steps
                        .entry(numbers.value(row))
                        .or_insert((epochs.value(row), Vec::new()))
                        .1
                        .push(source as i64);
                }
            }
        }
        steps.into_values().collect()
    }

    /// A run's sample log, as (epoch, step, position, sample id).
    pub fn samples(&self, run: &str) -> Vec<[u64; 4]> {
        let mut rows = Vec::new();
        for file in fs::read_dir(self.path(run).join("samples")).unwrap() {
            for records in
                ParquetRecordBatchReader::try_new(File::open(file.unwrap().path()).unwrap(), 4096).unwrap()
            {
                let records = records.unwrap();
                let columns = ["epoch", "step", "position", "sample_id"]
                    .map(|name| records[name].as_primitive::<UInt64Type>());
                rows.extend((0..records.num_rows()).map(|row| columns.map(|column| column.value(row))));
            }
        }
        rows.sort_unstable();
        rows
    }
}

/// Runs `work` in real processes, each a copy of this binary that runs the calling test again.
/// In such a copy the call does not return.
pub fn in_processes(
    processes: usize,
    workers: usize,
    work: impl FnOnce(Cluster) -> Result<()>,
) -> Vec<Ended> {
    const ROLE: &str = "EPOCHFLOW_TEST_PROCESS";
    if let Ok(role) = std::env::var(ROLE) {
        let mut words = role.split(' ');
        let index = words.next().unwrap().parse().unwrap();
        work(Cluster::workers(workers).process(index, words)).unwrap_or_else(|error| error.exit());
        std::process::exit(0);
    }
    let test = thread::current().name().unwrap().to_owned();
    let addresses = free_addresses(processes).join(" ");
    let start = |index| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env_remove("RUST_BACKTRACE");
        Running::start(
            command.args([&test, "--exact", "--nocapture"]).env(ROLE, format!("{index} {addresses}")),
        )
    };
    (0..processes).map(start).collect::<Vec<_>>().into_iter().map(Running::wait).collect()
}

/// Whether this is a copy of the test binary with `variables` set. Otherwise it runs the calling test
/// again in such a copy, which must pass.
pub fn is_copy_with(variables: &[(&str, &Path)]) -> bool {
    const MARK: &str = "EPOCHFLOW_TEST_COPY";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let test = thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([&test, "--exact", "--nocapture"]).env(MARK, "1").envs(variables.iter().copied());
    crate::support::assert_says(Running::start(&mut command).wait().succeeded().stdout, &["1 passed"]);
    false
}

pub fn python(script: &str, arguments: &[&Path]) -> Value {
    let mut command = Command::new(Path::new(CHECKOUT).join(".venv/bin/python"));
    command.arg(Path::new(CHECKOUT).join("tests").join(script)).args(arguments);
    // Python needs the real libtorch, where a test has a simulated one.
    command.env("PYTHONPATH", Path::new(CHECKOUT).join("benches/peers")).env_remove("LD_LIBRARY_PATH");
    serde_json::from_str(&Running::start(&mut command).wait().succeeded().stdout).unwrap()
}

/// Runs a task of `hugging_face.py` on a folder.
pub fn hugging_face(task: &str, folder: &Path, words: &[&str]) -> Value {
    let words = words.iter().map(Path::new);
    python("hugging_face.py", &[task.as_ref(), folder].into_iter().chain(words).collect::<Vec<_>>())
}
