//! The verdict on each epoch, and the rows of one step.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::files::Files;
use super::samples::{Row, SampleLog};
use crate::cli::lines::{Balance, damaged_logs, each_line, is_audit_error, no_run};
use crate::cli::output::say;
use crate::run::checkpoint::newest_log_checksums;
use crate::run::directory::{EPOCHS, FAILURE, FILES, RUN, STEPS};
use crate::wording::counted;
use crate::{Error, ErrorKind, Result};

#[derive(Args)]
pub(in crate::cli) struct Arguments {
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
    #[serde(default)]
    tokens: u64,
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
    tokens: u64,
    #[serde(default)]
    skipped: bool,
}

struct Logs {
    files: Files,
    samples: SampleLog,
    /// The logs that are not as the run wrote them. What they say is no evidence against the run.
    damaged: Vec<String>,
    /// Without them, as in a run of format 1, damage shows only in that the logs disagree.
    has_checksums: bool,
}

/// Reads a whole log, without a last line that a kill has cut short.
fn lines<T: DeserializeOwned>(run: &Path, name: &str, damaged: &[String]) -> Result<Vec<T>> {
    let mut all = Vec::new();
    each_line(run, name, damaged, |line| {
        all.push(line);
        Ok(())
    })?;
    Ok(all)
}

fn trained(steps: &[StepLine]) -> u64 {
    steps.iter().filter(|step| !step.skipped).map(|step| step.rows).fold(0, u64::saturating_add)
}

impl EpochLine {
    /// Returns how the verdict on a packed epoch begins, or what is wrong with its tokens.
    fn token_verdict(&self, steps: &[StepLine]) -> Result<String, String> {
        let Some(audit) = &self.audit.tokens else { return Ok(String::new()) };
        let trained =
            steps.iter().filter(|step| !step.skipped).map(|step| step.tokens).fold(0, u64::saturating_add);
        match audit.passes(self.tokens, trained) {
            true => Ok(format!(
                "tokens: {audit} = {trained} trained, each once; rows, with documents replaced by sequences: "
            )),
            false => Err(format!("tokens: {audit}, but the steps have {}", counted(trained, "token"))),
        }
    }
}

impl Arguments {
    pub(in crate::cli) fn run(&self) -> Result<()> {
        let run = &self.run;
        if !run.join(RUN).exists() {
            return Err(no_run(run));
        }
        let checksums = newest_log_checksums(run)?;
        let damaged = damaged_logs(run, &checksums)?;
        for name in &damaged {
            say(format!("warning: {:?} is damaged, so it may not say what the run did", run.join(name)));
        }
        // The steps are read after the epochs, so that they cover those even while the run writes.
        let epochs = lines(run, EPOCHS, &damaged)?;
        let steps = lines(run, STEPS, &damaged)?;
        let files = Files::new(lines(run, FILES, &damaged)?);
        let logs = Logs {
            files,
            samples: SampleLog::open(run, &damaged)?,
            damaged: damaged.into_iter().filter(|name| [STEPS, EPOCHS, FILES].contains(&&name[..])).collect(),
            has_checksums: !checksums.is_empty(),
        };
        match self.step {
            Some(step) => logs.show_step(step, &steps),
            None => {
                logs.show_epochs(epochs, steps, &fs::read_to_string(run.join(FAILURE)).unwrap_or_default())
            }
        }
    }
}

impl Logs {
    fn show_step(mut self, wanted: u64, steps: &[StepLine]) -> Result<()> {
        let beyond = || {
            let steps = counted(steps.len(), "step");
            Error::settings(format!("the run has {steps}, counted from 0; choose one of those"))
        };
        let step = steps.iter().find(|step| step.step == wanted).ok_or_else(beyond)?;
        if let Some(name) = self.samples.damaged(wanted, wanted).first() {
            return Err(Error::data(format!("{name} is damaged; restore the file")));
        }
        let samples = self.samples.rows(wanted, wanted)?;
        self.files.advance_to(step.phase, step.epoch);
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
        for Row { position, id, sources, .. } in samples {
            let places = sources.iter().map(|&[row, start, count]| match count {
                0 => self.files.name(row),
                _ => {
                    format!("{}, tokens {start} to {}", self.files.name(row), start.saturating_add(count - 1))
                }
            });
            let places =
                places.reduce(|all, place| format!("{all}; {place}")).unwrap_or_else(|| self.files.name(id));
            say(format!("  position {position}: sample {id}, {places}"));
        }
        Ok(())
    }

    /// `failure` is the error that the run ended with, if any.
    fn show_epochs(mut self, epochs: Vec<EpochLine>, steps: Vec<StepLine>, failure: &str) -> Result<()> {
        let mut by_epoch: BTreeMap<_, _> =
            epochs.into_iter().map(|line| (line.epoch, (Some(line), Vec::new()))).collect();
        for step in steps {
            by_epoch.entry(step.epoch).or_default().1.push(step);
        }
        let mut has_failed = is_audit_error(failure);
        let mut unusable: BTreeSet<_> = self.damaged.iter().cloned().collect();
        for (epoch, (line, steps)) in by_epoch {
            let verdict = self.verdict(line.as_ref(), &steps)?;
            let span = steps.first().zip(steps.last());
            let mut damaged =
                span.map(|(first, last)| self.samples.damaged(first.step, last.step)).unwrap_or_default();
            if verdict.is_err() || line.is_none() {
                damaged.extend(self.damaged.iter().cloned());
            }
            let balances = line.as_ref().is_some_and(|line| line.audit.passes(line.rows, line.rows));
            if !self.has_checksums
                && balances
                && line.as_ref().is_some_and(|line| line.rows != trained(&steps))
            {
                damaged.insert(STEPS.to_owned());
            }
            match (damaged.first(), verdict) {
                (Some(name), _) => {
                    say(format!("epoch {epoch}: cannot be checked again, since {name} is damaged"))
                }
                (None, Ok(verdict)) => say(format!("epoch {epoch}: {verdict}")),
                (None, Err(problem)) => {
                    has_failed = true;
                    say(format!("epoch {epoch}: FAILED: {problem}"));
                }
            }
            unusable.extend(damaged);
        }
        if !failure.is_empty() {
            say(format!("the run ended with an error: {}", failure.trim_end()));
        }
        match unusable.first() {
            _ if has_failed => {
                Err(Error::new(ErrorKind::Audit, "the audit has failed; do not use this run's model"))
            }
            Some(name) => Err(Error::data(format!(
                "{name} is damaged, which says nothing against the model, since a run stops at an epoch that \
                 fails its own audit; restore the file to check every epoch again"
            ))),
            None => Ok(()),
        }
    }

    /// Returns what can be said for an epoch, or what is wrong with it.
    fn verdict(&mut self, line: Option<&EpochLine>, steps: &[StepLine]) -> Result<Result<String, String>> {
        let trained = trained(steps);
        Ok(self.recheck(line, steps)?.and_then(|log| match line {
            None => Ok(format!("not complete, so no verdict: {} so far{log}", counted(trained, "row"))),
            Some(line) if line.audit.passes(line.rows, trained) => Ok(format!(
                "passed: {}{} = {trained} trained, each once{log}",
                line.token_verdict(steps)?,
                line.audit
            )),
            Some(line) => Err(format!("{}, but the steps have {}", line.audit, counted(trained, "row"))),
        }))
    }

    /// Returns what the sample log adds to a verdict, or what is wrong in it.
    fn recheck(&mut self, line: Option<&EpochLine>, steps: &[StepLine]) -> Result<Result<String, String>> {
        let Some((first, last)) = steps.first().zip(steps.last()) else { return Ok(Ok(String::new())) };
        let logged = self.samples.rows(first.step, last.step)?;
        // A mixture's repeat has an id of its own, and names its source row.
        let source_rows = logged.iter().map(|row| row.sources.first().map_or(row.id, |[id, ..]| *id));
        let mut ids: Vec<_> = logged.iter().map(|row| row.id).collect();
        ids.sort_unstable();
        self.files.advance_to(first.phase, first.epoch);
        let files = &self.files;
        let rows = steps.iter().map(|step| step.rows).fold(0, u64::saturating_add);
        // Stages may declare repeats, and make rows with ids of their own.
        let as_planned = line.is_some_and(|line| line.audit.added == 0);
        let repeated = ids.windows(2).find(|pair| pair[0] == pair[1]).filter(|_| as_planned);
        Ok(match (repeated, source_rows.filter(|&id| as_planned && files.find(id).is_none()).min()) {
            (Some(pair), _) => Err(format!("the sample log has {} twice", files.name(pair[0]))),
            (_, Some(id)) => Err(format!("the sample log has sample {id}, which is in no file")),
            _ if ids.is_empty() => Ok(String::new()),
            _ if ids.len() as u64 == rows => Ok("; the sample log agrees".to_owned()),
            _ => Ok(format!("; the sample log has only {} of its rows", ids.len())),
        })
    }
}
