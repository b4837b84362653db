//! What the page shows of one run, gathered in one pass over each log.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::curve::Curve;
use super::html::counted;
use super::logs::{self, EpochLine, EvaluationLine, Float, Scores, StepLine};
use super::timing::Timing;
use crate::Result;
use crate::cli::lines::{Balance, damaged_logs, each_line, is_audit_error};
use crate::run::checkpoint::newest_log_checksums;
use crate::run::directory::{EPOCHS, EVALUATION, EVALUATIONS, FAILURE, MODEL, STEPS, UNFINISHED};

#[derive(Default)]
pub(super) enum State {
    Finished,
    /// The run has its model, but `--max-steps` came before the end of its last phase.
    CutShort,
    /// The run is in progress, or was interrupted or killed.
    Unfinished,
    /// The run has taken no step, or the directory is a copy of the logs alone.
    #[default]
    NoModel,
    Failed(String),
}

/// The rows that an epoch's line claims, beside those that its steps have trained.
#[derive(Default)]
pub(super) struct EpochCounts {
    /// The rows and the balance in the epoch's line, which it has if it is complete.
    pub(super) claimed: Option<(u64, Balance)>,
    /// The rows of its steps that were not skipped.
    pub(super) trained: u64,
    /// Whether the counts come from a damaged log, and so are no evidence against the run.
    pub(super) is_doubtful: bool,
}

impl EpochCounts {
    /// Returns `None` for an epoch that is not complete, or cannot be checked.
    pub(super) fn passed(&self) -> Option<bool> {
        let passed = self.claimed.as_ref().map(|(rows, balance)| balance.passes(*rows, self.trained));
        passed.filter(|&passed| passed || !self.is_doubtful)
    }
}

/// A loss and its heads, over samples seen.
#[derive(Default)]
pub(super) struct Losses {
    pub(super) total: Curve,
    pub(super) heads: BTreeMap<String, Curve>,
}

#[derive(Default)]
pub(super) struct Run {
    /// Its position on the command line.
    pub(super) index: usize,
    pub(super) name: String,
    pub(super) path: PathBuf,
    pub(super) about: Value,
    pub(super) state: State,
    /// What the reader must know to trust the rest.
    pub(super) notes: Vec<String>,
    pub(super) steps: u64,
    /// The rows of all steps, skipped ones included.
    pub(super) samples: u64,
    skipped_steps: u64,
    /// The steps with a loss scale, which only `f16` has.
    scaled_steps: u64,
    /// How far the phase that is the program's last has come. Only complete epochs count.
    last_phase_steps: u64,
    last_phase_epochs: u64,
    /// The samples seen before each phase that has a step, by phase.
    pub(super) phase_starts: BTreeMap<u64, u64>,
    pub(super) training: Losses,
    pub(super) learning_rate: Curve,
    pub(super) gradient_norm: Curve,
    pub(super) loss_scale: Curve,
    pub(super) evaluation: Losses,
    pub(super) metrics: BTreeMap<String, Curve>,
    /// The scores of the saved model.
    pub(super) scores: Option<Scores>,
    /// These three are over epochs.
    pub(super) seconds: Curve,
    pub(super) microseconds_per_sample: Curve,
    pub(super) mebibytes: Curve,
    pub(super) timing: Option<Timing>,
    pub(super) epoch_counts: BTreeMap<u64, EpochCounts>,
}

impl Run {
    pub(super) fn read(path: &Path, index: usize, name: String) -> Result<Self> {
        let mut run =
            Self { index, name, path: path.to_owned(), about: logs::about(path)?, ..Self::default() };
        run.state = match logs::bytes(&path.join(FAILURE))? {
            Some(error) => State::Failed(String::from_utf8_lossy(&error).trim_end().to_owned()),
            None if path.join(UNFINISHED).exists() => State::Unfinished,
            None if path.join(MODEL).exists() => State::Finished,
            None => State::NoModel,
        };
        // Otherwise the scores may be those of an earlier start's model.
        if matches!(run.state, State::Finished) {
            run.scores = logs::json(&path.join(EVALUATION))?;
        }
        run.read_logs(path)?;
        if matches!(run.state, State::Finished) && run.is_cut_short() {
            run.state = State::CutShort;
        }
        if run.skipped_steps > 0 {
            let steps = counted(run.skipped_steps, "step");
            run.notes.push(format!("It skipped {steps} whose loss or gradient was not finite."));
        }
        run.notes.extend(run.change_of_precision());
        Ok(run)
    }

    fn is_last(&self, phase: u64) -> bool {
        phase == self.about["earlier_phases"].as_array().map_or(0, Vec::len) as u64
    }

    /// A run that reaches its limit with its very last step has finished.
    fn is_cut_short(&self) -> bool {
        let setting = |name: &str| self.about["settings"][name].as_u64();
        let has_more_to_do = match setting("steps") {
            Some(steps) => self.last_phase_steps < steps,
            None => setting("epochs").is_some_and(|epochs| self.last_phase_epochs < epochs),
        };
        has_more_to_do && setting("max_steps").is_some_and(|most| self.steps >= most)
    }

    /// Returns a note if the precision has changed between starts.
    ///
    /// `run.json` has only the last start's precision, and the logs do not tell `f32` from `bf16`.
    fn change_of_precision(&self) -> Option<String> {
        let last = self.about["settings"]["precision"].as_str()?;
        let (steps, earlier) = match last {
            "f16" => (self.steps - self.scaled_steps, "f32 or bf16"),
            _ => (self.scaled_steps, "f16"),
        };
        (steps > 0).then(|| {
            format!("It took {} in {earlier}, before its last start in {last}.", counted(steps, "step"))
        })
    }

    /// The steps are read last, so that they cover the other logs even while the run writes them.
    fn read_logs(&mut self, path: &Path) -> Result<()> {
        let mut evaluations = VecDeque::<EvaluationLine>::new();
        let damaged = damaged_logs(path, &newest_log_checksums(path)?)?;
        let may_have_gaps = damaged.iter().any(|name| name == STEPS);
        let epochs_cut = each_line(path, EPOCHS, &damaged, |line| self.add_epoch(line))?;
        let evaluations_cut = each_line(path, EVALUATIONS, &damaged, |line: EvaluationLine| {
            if let Some(last) = evaluations.back().filter(|last| last.steps > line.steps) {
                return Err(format!(
                    "the evaluation after {} follows that after {}",
                    counted(line.steps, "step"),
                    last.steps
                ));
            }
            evaluations.push_back(line);
            Ok(())
        })?;
        self.add_evaluations(&mut evaluations);
        let steps_cut = each_line(path, STEPS, &damaged, |line: StepLine| {
            if may_have_gaps {
                self.steps = line.step.min(u64::MAX - 1);
            }
            self.add_step(line).map(|()| self.add_evaluations(&mut evaluations))
        })?;

        let is_doubtful = may_have_gaps || damaged.iter().any(|name| name == EPOCHS);
        self.epoch_counts.values_mut().for_each(|counts| counts.is_doubtful = is_doubtful);
        self.notes.extend(damaged.iter().map(|log| {
            format!(
                "{log} is damaged, so the curves and counts from it may be wrong. The model is not affected."
            )
        }));
        let cut = [(STEPS, steps_cut), (EPOCHS, epochs_cut), (EVALUATIONS, evaluations_cut)];
        for (log, _) in cut.into_iter().filter(|(_, is_cut)| *is_cut) {
            self.notes.push(format!("The last line of {log} is cut short, and is left out."));
        }
        if !evaluations.is_empty() {
            let late = counted(evaluations.len() as u64, "evaluation");
            self.notes.push(format!("The curves leave out {late} after the last step in {STEPS}."));
        }
        Ok(())
    }

    fn add_step(&mut self, line: StepLine) -> Result<(), String> {
        // With a line lost or repeated, every later count of samples would be wrong.
        if line.step != self.steps {
            return Err(format!("it has step {} where step {} belongs", line.step, self.steps));
        }
        self.phase_starts.entry(line.phase).or_insert(self.samples);
        self.samples = self.samples.checked_add(line.rows).ok_or("it has too many rows")?;
        self.steps += 1;
        self.skipped_steps += u64::from(line.skipped);
        self.scaled_steps += u64::from(line.loss_scale.is_some());
        self.last_phase_steps += u64::from(self.is_last(line.phase));
        self.epoch_counts.entry(line.epoch).or_default().trained += if line.skipped { 0 } else { line.rows };

        let samples = self.samples;
        // A step in which no head had a term has no loss, although its line says 0.
        if !line.heads.is_empty() || line.loss.0 != 0.0 {
            self.training.total.add_weighted(samples, line.loss.0, line.rows);
        }
        add_each(&mut self.training.heads, line.heads, samples, line.rows);
        self.learning_rate.add(samples, line.lr.0);
        if let Some(norm) = line.gradient_norm {
            self.gradient_norm.add(samples, norm.0);
        }
        if let Some(scale) = line.loss_scale {
            self.loss_scale.add(samples, scale.0);
        }
        Ok(())
    }

    /// Adds the evaluations that were made after the steps so far.
    fn add_evaluations(&mut self, waiting: &mut VecDeque<EvaluationLine>) {
        let due = waiting.iter().take_while(|line| line.steps <= self.steps).count();
        for EvaluationLine { scores, .. } in waiting.drain(..due) {
            self.evaluation.total.add(self.samples, scores.loss.0);
            add_each(&mut self.evaluation.heads, scores.heads, self.samples, 1);
            add_each(&mut self.metrics, scores.metrics, self.samples, 1);
        }
    }

    fn add_epoch(&mut self, line: EpochLine) -> Result<(), String> {
        if let Some((last, _)) = self.epoch_counts.last_key_value().filter(|(last, _)| **last >= line.epoch) {
            return Err(format!("epoch {} follows epoch {last}", line.epoch));
        }
        if line.seconds < 0.0 {
            return Err(format!("the epoch took {} seconds", line.seconds));
        }
        self.seconds.add(line.epoch, line.seconds);
        if line.rows > 0 {
            self.microseconds_per_sample.add(line.epoch, line.seconds * 1e6 / line.rows as f64);
        }
        if let Some(bytes) = line.rss_bytes {
            self.mebibytes.add(line.epoch, bytes as f64 / f64::from(1 << 20));
        }
        self.last_phase_epochs += u64::from(self.is_last(line.phase));
        Timing::add(&mut self.timing, &line);
        self.epoch_counts.insert(
            line.epoch,
            EpochCounts { claimed: Some((line.rows, line.audit)), ..EpochCounts::default() },
        );
        Ok(())
    }

    pub(super) fn audit_has_failed(&self) -> bool {
        self.epoch_counts.values().any(|counts| counts.passed() == Some(false))
            || matches!(&self.state, State::Failed(error) if is_audit_error(error))
    }
}

fn add_each(curves: &mut BTreeMap<String, Curve>, values: BTreeMap<String, Float>, x: u64, weight: u64) {
    for (name, value) in values {
        curves.entry(name).or_default().add_weighted(x, value.0, weight);
    }
}
