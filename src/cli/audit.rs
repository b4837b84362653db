//! `epochflow audit`: the run's own verdicts, checked again against its sample log if it has one.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use arrow::array::AsArray;
use arrow::datatypes::UInt64Type;
use clap::Args;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::lines::{Balance, each_line, is_audit_error, no_run};
use super::output::say;
use crate::run::directory::{EPOCHS, FAILURE, FILES, RUN, SAMPLES, STEPS, numbered};
use crate::wording::counted;
use crate::{Error, ErrorKind, Result};

#[derive(Args)]
pub(super) struct Arguments {
    /// The run directory
    run: PathBuf,

    /// Show this step's files and rows instead; steps count from 0 over the whole run
    #[arg(long, value_name = "N")]
    step: Option<u64>,
}

#[derive(Deserialize)]
struct EpochLine {
    epoch: u64,
    rows: u64,
    audit: Balance,
}

/// The fields of a step that the audit needs. There are no more, since it holds all steps at once.
#[derive(Deserialize)]
struct StepLine {
    step: u64,
    epoch: u64,
    phase: u64,
    rows: u64,
    #[serde(default)]
    skipped: bool,
}

#[derive(Deserialize)]
struct FileLine {
    epoch: u64,
    phase: u64,
    change: i64,
    path: String,
    first_sample_id: u64,
    rows: u64,
}

/// The files of one epoch, by their first ids.
struct Files<'a>(BTreeMap<u64, &'a FileLine>);

impl<'a> Files<'a> {
    fn of(updates: &'a [FileLine], step: &StepLine) -> Self {
        let mut files = BTreeMap::new();
        for update in updates.iter().filter(|update| update.phase == step.phase && update.epoch <= step.epoch)
        {
            if update.change > 0 {
                files.insert(update.first_sample_id, update);
            } else {
                files.remove(&update.first_sample_id);
            }
        }
        Self(files)
    }

    fn find(&self, id: u64) -> Option<(&'a str, u64)> {
        let (first, file) = self.0.range(..=id).next_back()?;
        (id - first < file.rows).then_some((&file.path, id - first))
    }

    fn name(&self, id: u64) -> String {
        self.find(id)
            .map_or_else(|| "made by a stage".to_owned(), |(path, row)| format!("{path:?}, row {row}"))
    }
}

/// Reads a whole log, without a last line that a kill has cut short.
fn lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let mut all = Vec::new();
    each_line(path, |line| {
        all.push(line);
        Ok(())
    })?;
    Ok(all)
}

impl Arguments {
    pub(super) fn run(&self) -> Result<()> {
        if !self.run.join(RUN).exists() {
            return Err(no_run(&self.run));
        }
        let steps = lines::<StepLine>(&self.run.join(STEPS))?;
        let files = lines(&self.run.join(FILES))?;
        match self.step {
            Some(step) => self.show_step(step, &steps, &files),
            None => self.show_epochs(&steps, &files),
        }
    }

    /// Returns the logged step, position and id of each sample in a range of steps.
    fn samples(&self, first: u64, last: u64) -> Result<Vec<[u64; 3]>> {
        let files = numbered(&self.run.join(SAMPLES), ".parquet")?;
        let mut rows = Vec::new();
        let from = files.range(..=first).next_back().map_or(0, |(step, _)| *step);
        for path in files.range(from..=last).map(|(_, path)| path) {
            let damaged =
                |cause: String| Error::data(format!("{path:?} is damaged ({cause}); restore the file"));
            let reader = ParquetRecordBatchReader::try_new(File::open(path)?, 1 << 16);
            for records in reader.map_err(|cause| damaged(cause.to_string()))? {
                let records = records.map_err(|cause| damaged(cause.to_string()))?;
                let column = |name| records.column_by_name(name)?.as_primitive_opt::<UInt64Type>();
                let [Some(step), Some(position), Some(id)] = ["step", "position", "sample_id"].map(column)
                else {
                    return Err(damaged("it lacks a column".to_owned()));
                };
                let all =
                    (0..records.num_rows()).map(|row| [step, position, id].map(|column| column.value(row)));
                rows.extend(all.filter(|[step, ..]| (first..=last).contains(step)));
            }
        }
        Ok(rows)
    }

    fn show_step(&self, wanted: u64, steps: &[StepLine], files: &[FileLine]) -> Result<()> {
        let beyond = || {
            let steps = counted(steps.len(), "step");
            Error::settings(format!("the run has {steps}, counted from 0; choose one of those"))
        };
        let step = steps.iter().find(|step| step.step == wanted).ok_or_else(beyond)?;
        let samples = self.samples(wanted, wanted)?;
        let files = Files::of(files, step);
        if samples.is_empty() {
            return Err(Error::settings(format!(
                "the samples of step {wanted} were not logged; run with --log-samples, which gives the same order"
            )));
        }
        say(format!(
            "step {wanted}: epoch {}, {}{}",
            step.epoch,
            counted(step.rows, "row"),
            if step.skipped { ", skipped" } else { "" }
        ));
        for [_, position, id] in samples {
            say(format!("  position {position}: sample {id}, {}", files.name(id)));
        }
        Ok(())
    }

    fn show_epochs(&self, steps: &[StepLine], files: &[FileLine]) -> Result<()> {
        let passed: BTreeMap<_, _> =
            lines::<EpochLine>(&self.run.join(EPOCHS))?.into_iter().map(|line| (line.epoch, line)).collect();
        let mut by_epoch: BTreeMap<_, &[StepLine]> = passed.keys().map(|&epoch| (epoch, &[][..])).collect();
        by_epoch.extend(
            steps.chunk_by(|left, right| left.epoch == right.epoch).map(|steps| (steps[0].epoch, steps)),
        );
        let mut failed = 0;
        for (epoch, steps) in by_epoch {
            let trained: u64 = steps.iter().filter(|step| !step.skipped).map(|step| step.rows).sum();
            let verdict = match (passed.get(&epoch), self.recheck(steps, files, passed.get(&epoch))?) {
                (_, Err(problem)) => Err(problem),
                (None, Ok(log)) => {
                    Ok(format!("not complete, so no verdict: {} so far{log}", counted(trained, "row")))
                }
                (Some(EpochLine { rows, audit, .. }), Ok(log)) if audit.passes(*rows, trained) => {
                    Ok(format!("passed: {audit} = {trained} trained, each once{log}"))
                }
                (Some(line), Ok(_)) => {
                    Err(format!("{}, but the steps have {}", line.audit, counted(trained, "row")))
                }
            };
            failed += u64::from(verdict.is_err());
            say(format!("epoch {epoch}: {}", verdict.unwrap_or_else(|problem| format!("FAILED: {problem}"))));
        }
        let failure = fs::read_to_string(self.run.join(FAILURE)).unwrap_or_default();
        if !failure.is_empty() {
            say(format!("the run ended with an error: {}", failure.trim_end()));
        }
        if failed > 0 || is_audit_error(&failure) {
            return Err(Error::new(ErrorKind::Audit, "the audit has failed; do not use this run's model"));
        }
        Ok(())
    }

    /// Returns what the sample log adds to a verdict, or what is wrong in it.
    fn recheck(
        &self,
        steps: &[StepLine],
        files: &[FileLine],
        line: Option<&EpochLine>,
    ) -> Result<Result<String, String>> {
        let Some(first) = steps.first() else { return Ok(Ok(String::new())) };
        let last = steps.last().unwrap_or(first);
        let mut ids: Vec<_> = self.samples(first.step, last.step)?.into_iter().map(|[.., id]| id).collect();
        ids.sort_unstable();
        let files = Files::of(files, first);
        let rows: u64 = steps.iter().map(|step| step.rows).sum();
        // Stages may declare repeats, and make rows with ids of their own.
        let as_planned = line.is_some_and(|line| line.audit.added == 0);
        let repeated = ids.windows(2).find(|pair| pair[0] == pair[1]).filter(|_| as_planned);
        Ok(match (repeated, ids.iter().find(|&&id| as_planned && files.find(id).is_none())) {
            (Some(pair), _) => Err(format!("the sample log has {} twice", files.name(pair[0]))),
            (_, Some(id)) => Err(format!("the sample log has sample {id}, which is in no file")),
            _ if ids.is_empty() => Ok(String::new()),
            _ if ids.len() as u64 == rows => Ok("; the sample log agrees".to_owned()),
            _ => Ok(format!("; the sample log has only {} of its rows", ids.len())),
        })
    }
}
