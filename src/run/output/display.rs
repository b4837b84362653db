//! Progress on standard error: a bar on a terminal, and plain lines anywhere else.

use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::time_split::TimeSplit;
use crate::error::printable;
use crate::plan::Plan;
use crate::state::{Epoch, Evaluation, PhaseStart, SourceAudit, Step, TrainState};
use crate::wording::counted;

const BETWEEN_DRAWS: Duration = Duration::from_millis(100);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(30);
const BETWEEN_LINES: Duration = Duration::from_secs(10);

pub(in crate::run) struct Display {
    /// The bar is hidden unless standard error is a terminal.
    bar: ProgressBar,
    out: Option<PathBuf>,
    /// What stands in front of each title, if the run has several phases.
    phase: String,
    /// The phase's epochs, counted over the whole run.
    epochs: Range<u64>,
    last_step: Option<u64>,
    /// The rows that an epoch is expected to have: the data's, and later the last epoch's.
    epoch_rows: u64,
    /// Whether those are estimated at each step instead, since the data is packed or mixed.
    estimates_rows: bool,
    is_packed: bool,
    is_mixed: bool,
    started: Instant,
    rows: u64,
    tokens: u64,
    /// When the last step ended, and the warnings about that since.
    stalled: (Instant, u32),
    shown: Instant,
    /// The skipped steps since the last epoch's line.
    skipped: u64,
    split: TimeSplit,
    /// The steps that the split covers.
    timed_steps: u64,
}

impl Display {
    pub(in crate::run) fn new(out: Option<PathBuf>) -> Self {
        let style = ProgressStyle::with_template("{prefix} {wide_bar}\n{msg}").expect("a valid template");
        let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr());
        Self {
            bar: bar.with_style(style).with_finish(ProgressFinish::AndClear),
            out,
            phase: String::new(),
            epochs: 0..0,
            last_step: None,
            epoch_rows: 0,
            estimates_rows: false,
            is_packed: false,
            is_mixed: false,
            tokens: 0,
            started: Instant::now(),
            rows: 0,
            stalled: (Instant::now(), 0),
            shown: Instant::now(),
            skipped: 0,
            split: TimeSplit::default(),
            timed_steps: 0,
        }
    }

    /// Starts on a phase, one of `phases`. `resumed` is the state of the checkpoint that it goes on from.
    pub(in crate::run) fn begin(
        &mut self,
        plan: &Plan,
        start: &PhaseStart,
        phases: usize,
        resumed: Option<TrainState>,
    ) {
        self.is_packed = plan.settings.packing.is_some();
        self.is_mixed |= plan.shares().is_some();
        if phases > 1 {
            self.phase = format!("phase {}/{phases}, ", start.phase + 1);
        }
        self.epochs = start.epoch..plan.settings.end_epoch(start);
        self.last_step = plan.settings.last_step(start);
        self.epoch_rows = plan.rows();
        self.estimates_rows = plan.settings.packing.is_some() || !plan.reads_all_blocks();
        self.rows = 0;
        self.tokens = 0;
        self.started = Instant::now();
        if let Some(TrainState { steps, cursor, .. }) = resumed {
            let place = if cursor.epoch < self.epochs.end {
                format!(", in {}", self.title(cursor.epoch))
            } else {
                String::new()
            };
            self.line(&format!("resuming after {}{place}", counted(steps, "step")));
        }
    }

    pub(in crate::run) fn step(&mut self, step: &Step) {
        self.skipped += u64::from(step.skipped);
        self.rows += step.rows;
        self.tokens += step.tokens;
        self.stalled = (Instant::now(), 0);
        if self.shown.elapsed() < if self.bar.is_hidden() { BETWEEN_LINES } else { BETWEEN_DRAWS } {
            return;
        }
        self.shown = Instant::now();

        let seconds = self.started.elapsed().as_secs_f64();
        let rate = self.rows as f64 / seconds;
        let done = step.position + step.rows;
        if self.estimates_rows {
            self.epoch_rows = (done as f64 / step.epoch_fraction) as u64;
        }
        let later_rows = (self.epochs.end - step.epoch - 1).saturating_mul(self.epoch_rows);
        let allowed_rows =
            self.last_step.map_or(u64::MAX, |most| (most - step.step - 1).saturating_mul(step.rows));
        let left = self.epoch_rows.saturating_sub(done).saturating_add(later_rows).min(allowed_rows);
        let pace = format!("{}, {} left", speed(self.rows, self.tokens, seconds), clock(left as f64 / rate));
        let losses = losses(step.loss, &step.heads);
        if self.bar.is_hidden() {
            self.line(&format!(
                "{}: step {}, {} so far, {pace}, {losses}",
                self.title(step.epoch),
                step.step,
                counted(done, "row")
            ));
        } else {
            self.bar.update(|state| {
                state.set_len(self.epoch_rows.max(done));
                state.set_pos(done);
            });
            self.bar.set_prefix(format!("{}: {pace}", self.title(step.epoch)));
            self.bar.set_message(one_line(&losses));
        }
    }

    /// Warns when no step has ended for long, at doubling intervals.
    pub(in crate::run) fn warn_if_stalled(&mut self) {
        let (since, warnings) = &mut self.stalled;
        if since.elapsed() >= BETWEEN_WARNINGS * (1 << *warnings) {
            *warnings += 1;
            let waited = clock(since.elapsed().as_secs_f64());
            self.line(&format!(
                "warning: no step has ended for {waited}; unless a stage or the model is that slow, an operator \
                 is holding rows back for a later timestamp, which will not be read until it lets go"
            ));
        }
    }

    pub(in crate::run) fn epoch(&mut self, epoch: &Epoch) {
        let Epoch { rows, tokens, steps, seconds, .. } = *epoch;
        let title = self.title(epoch.epoch);
        self.split.add(&epoch.workers);
        self.timed_steps += steps;
        if let skipped @ 1.. = std::mem::take(&mut self.skipped) {
            self.line(&format!(
                "warning: {title} skipped {} whose loss or gradient was not finite",
                counted(skipped, "step")
            ));
        }
        if rows == 0 {
            let cause = if steps > 0 { "every step was skipped" } else { "every row was dropped" };
            return self.line(&format!("warning: {title} trained nothing, since {cause}"));
        }
        let ending = if epoch.audit.untrained > 0 { " (in part)" } else { "" };
        let speed = speed(rows, tokens, seconds);
        let losses = losses(epoch.loss, &epoch.heads);
        self.line(&format!(
            "{title}{ending}: {}, {}, {seconds:.1} s, {speed}, {losses}",
            amount(rows, tokens),
            counted(steps, "step")
        ));
        for SourceAudit { name, rows, tokens } in &epoch.sources {
            let (own, all, unit) =
                tokens.as_ref().map_or((rows, epoch.rows, "row"), |tokens| (tokens, epoch.tokens, "token"));
            let share = 100.0 * own.trained() as f64 / all as f64;
            self.line(&format!("{title}, source {name:?}: {}, {share:.1}%", counted(own.trained(), unit)));
        }
        self.epoch_rows = rows;
        if self.bar.is_hidden() {
            self.shown = Instant::now();
        }
    }

    /// An evaluation's time counts neither as training nor as a stall.
    pub(in crate::run) fn evaluated(&mut self, title: &str, result: &Evaluation, took: Duration) {
        self.started += took;
        self.stalled = (Instant::now(), 0);
        for text in describe_evaluation(title, result) {
            self.line(&format!("after {}, {text}", counted(result.steps, "step")));
        }
    }

    pub(in crate::run) fn finish(self, steps: u64, had_finished: bool, stopped_by: Option<&str>) {
        self.bar.finish_and_clear();
        self.split.verdict(self.timed_steps).iter().for_each(|verdict| self.line(verdict));

        let saved = match &self.out {
            Some(out) => format!("the model and the logs are in {out:?}"),
            None => "no run directory was given (--out)".to_owned(),
        };
        let done = if had_finished { "the run had already finished" } else { "done" };
        let by = stopped_by.map(|name| format!(", stopped by {name}")).unwrap_or_default();
        let steps = counted(steps, "step");
        let unit = if self.is_packed { "token" } else { "row" };
        let beyond = if self.is_mixed { " beyond the planned draws" } else { "" };
        self.line(&format!("{done} after {steps}{by}, with no {unit} lost or repeated{beyond}; {saved}"));
    }

    /// People count epochs from 1, as Keras's display does.
    fn title(&self, epoch: u64) -> String {
        let Range { start, end } = self.epochs;
        let all = if end == u64::MAX { String::new() } else { format!("/{}", end - start) };
        format!("{}epoch {}{all}", self.phase, epoch - start + 1)
    }

    /// A closed pipe is no reason to stop training.
    pub(in crate::run) fn line(&self, text: &str) {
        let _ = self.bar.suspend(|| writeln!(std::io::stderr(), "{}", one_line(text)));
    }
}

/// Returns a line for the result, and one for each named set and for the averaged weights.
pub(in crate::run) fn describe_evaluation(title: &str, evaluation: &Evaluation) -> Vec<String> {
    let others =
        evaluation.others().into_iter().map(|(prefix, other)| (format!("{title} ({prefix})"), other));
    let line = |(title, result): (String, &Evaluation)| {
        let metrics: String =
            result.metrics.iter().map(|(name, value)| format!(", {name} {value:.4}")).collect();
        format!(
            "{title}: {}, {}{metrics}",
            amount(result.rows, result.tokens),
            losses(result.loss, &result.heads)
        )
    };
    [(title.to_owned(), evaluation)].into_iter().chain(others).map(line).collect()
}

fn amount(rows: u64, tokens: u64) -> String {
    let rows = counted(rows, "row");
    if tokens > 0 { format!("{rows}, {}", counted(tokens, "token")) } else { rows }
}

fn speed(rows: u64, tokens: u64, seconds: f64) -> String {
    let (count, unit) = if tokens > 0 { (tokens, "tokens") } else { (rows, "rows") };
    format!("{:.0} {unit}/s", count as f64 / seconds)
}

pub(in crate::run) fn one_line(text: &str) -> String {
    printable(text).replace('\n', "\\n")
}

fn losses(loss: f64, heads: &[(String, f64)]) -> String {
    let each: Vec<_> = heads.iter().map(|(name, value)| format!("{name} {value:.4}")).collect();
    match heads.len() {
        0 | 1 => format!("loss {loss:.4}"),
        _ => format!("loss {loss:.4} ({})", each.join(", ")),
    }
}

fn clock(seconds: f64) -> String {
    match seconds.ceil() as u64 {
        all @ ..3600 => format!("{}:{:02}", all / 60, all % 60),
        all => format!("{}:{:02}:{:02}", all / 3600, all / 60 % 60, all % 60),
    }
}
