//! Runs a trainer: opens the data and the run directory, and builds the dataflow on each worker.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use timely::dataflow::operators::Inspect;
use timely::worker::Worker;

use super::directory::Claim;
use super::display::Display;
use super::recorder::Recorder;
use super::saver::Saver;
use super::scoring::score;
use super::store::Saved;
use super::terms::Terms;
use super::trainer::Checkpoints;
use super::{Report, Trainer};
use crate::cluster::{Layout, Process};
use crate::device::{CatchSignals, LIBTORCH_VERSION};
use crate::nn::Weights;
use crate::operators::{Allreduce, Checkpoint, Flow, Plan, Purpose, Saving, Settings};
use crate::{Cluster, Error, ErrorKind, Result};

/// The version of the run directory's layout, in `run.json`.
const FORMAT: u64 = 1;

/// What a process's workers share.
struct Run {
    trainer: Trainer,
    plan: Plan,
    held_out: Option<Plan>,
    warnings: Vec<String>,
    open_seconds: f64,
    /// Both are process 0's, until its workers take them.
    claim: Mutex<Option<Claim>>,
    saved: Mutex<Option<Saved>>,
    recorder: Mutex<Recorder>,
}

pub(super) fn run(trainer: Trainer, cluster: &Cluster) -> Result<Report> {
    let run = Arc::new(Run::prepare(trainer, cluster.layout()?).map_err(|error| cluster.abandon(error))?);
    let shared = run.clone();
    let outcome = cluster.execute(move |worker| shared.work(worker));

    // Lets go of the directory's lock and of the terminal, whatever threads are left.
    drop(run.claim.lock().unwrap_or_else(PoisonError::into_inner).take());
    let recorder = std::mem::take(&mut *run.recorder.lock().unwrap_or_else(PoisonError::into_inner));
    let weights = outcome?.swap_remove(0);
    if recorder.interrupted {
        let advice = if recorder.saved {
            "a checkpoint is saved, so --resume will go on"
        } else {
            "nothing is saved without --out"
        };
        return Err(Error::new(
            ErrorKind::Interrupted,
            format!("stopped by a signal after {} steps; {advice}", recorder.steps),
        ));
    }
    if let Some(display) = recorder.display {
        display.finish(recorder.steps, recorder.steps > 0 && !recorder.stepped);
    }
    Ok(Report {
        epochs: recorder.epochs,
        evaluations: recorder.evaluations,
        weights,
        warnings: run.warnings.clone(),
    })
}

impl Run {
    fn prepare(trainer: Trainer, layout: Layout) -> Result<Self> {
        let (started, leads) = (Instant::now(), layout.process == 0);
        if leads {
            check_flags(&trainer)?;
        }
        let settings = trainer.pipeline.settings.clone();
        let mut plan = Plan { settings, ..Plan::new(trainer.pipeline.source.clone())? };
        let held_out = trainer.held_out(Purpose::Evaluate)?;
        match (&held_out, plan.settings.eval_every, plan.settings.eval_epochs) {
            (Some(_), None, None) => plan.settings.eval_epochs = Some(1.0),
            (None, None, None) | (Some(_), ..) => {}
            (None, ..) => {
                return Err(Error::settings(
                    "there is nothing to evaluate on; give --eval or --validation-split",
                ));
            }
        }
        plan.check()?;
        if plan.rows() == 0 {
            return Err(Error::data("the training data has no rows; check the path"));
        }
        let mut warnings = Vec::from_iter(
            layout
                .unused_hostfile
                .then(|| "-n is 1, so the hostfile is not used and this process trains alone".to_owned()),
        );
        let out = trainer.out.as_ref().filter(|_| leads);
        let claimed =
            out.map(|path| Claim::new(path, trainer.checkpoints.resume, &mut warnings)).transpose()?;
        let (claim, saved) = claimed.map_or((None, None), |(claim, saved)| (Some(claim), saved));
        if let Some(Saved { terms, .. }) = &saved {
            terms.adopt(&mut plan.settings);
            warnings.extend(terms.check(&Terms::of(&plan, trainer.recipe.describe()))?);
        }
        warnings.extend(plan.warnings());
        let (claim, saved, open_seconds) =
            (Mutex::new(claim), Mutex::new(saved), started.elapsed().as_secs_f64());
        Ok(Self { trainer, plan, held_out, warnings, open_seconds, claim, saved, recorder: Mutex::default() })
    }

    fn work(self: &Arc<Self>, worker: &mut Worker) -> Result<Weights> {
        let process = Process::of(worker).expect("the cluster started this worker");
        let records = worker.index().is_multiple_of(process.layout.workers);
        let plan = self.plan_to_follow(&process)?;
        let (weights, pause) = worker.dataflow::<u64, _, _>(|scope| {
            let on_step = self.recording(records, &process, Recorder::step);
            let outputs = Flow::build(scope, &plan, |flow| {
                let batches = self.trainer.pipeline.wire(flow, plan.settings.validation_split);
                (self.trainer.model)(batches, flow)
                    .allreduce(flow, self.trainer.recipe.clone())
                    .inspect(on_step)
            });
            outputs.epochs.inspect(self.recording(records, &process, Recorder::epoch));
            (outputs.weights, outputs.pause)
        });
        let Settings { micro_batches, threads_per_worker, .. } = plan.settings;
        let held_out = self.held_out.clone().map(|held_out| {
            let settings = Settings { micro_batches, threads_per_worker, ..held_out.settings };
            Plan { settings, weights: Some(weights.clone()), ..held_out }
        });
        let evaluate = |worker: &mut Worker, scheduled| {
            let Some(plan) = &held_out else { return Ok(()) };
            let (evaluation, _) = score(worker, &self.trainer, plan, None)?;
            if records { self.recorder.lock().unwrap().evaluation(evaluation, scheduled) } else { Ok(()) }
        };

        // Only now is it certain that the checkpoint fits, and that the directory may be changed.
        let _guards = if records { Some((StopSaver(self), self.begin(plan, &process)?)) } else { None };
        loop {
            if pause.is_due() {
                evaluate(worker, true)?;
                pause.end();
            }
            if !worker.has_dataflows() {
                break;
            }
            worker.step_or_park(Some(Duration::from_secs(1)));
            if records {
                self.recorder.lock().unwrap().display.iter_mut().for_each(Display::tick);
            }
        }
        weights.check_finite()?;
        if pause.last_step().interrupted {
            return Ok(weights);
        }
        if !pause.last_step().evaluates {
            evaluate(worker, false)?;
        }
        let Recorder { directory, evaluations, .. } = &mut *self.recorder.lock().unwrap();
        directory
            .as_mut()
            .filter(|_| records)
            .map_or(Ok(()), |directory| directory.finish(&weights, evaluations.last()))?;
        Ok(weights)
    }

    /// The plan with process 0's checkpoint, and with the settings that this fills in.
    fn plan_to_follow(self: &Arc<Self>, process: &Process) -> Result<Plan> {
        let resumed: Option<(Terms, Arc<Checkpoint>)> = process.share("checkpoint", || {
            let mut saved = self.saved.lock().unwrap().take();
            if process.layout.processes > 1 {
                self.check_leader_has_the_paths(process)?;
                let own = bincode::serialize(&saved).map_err(Error::cluster)?;
                saved = bincode::deserialize(&process.all_gather("checkpoint", own.into())?[0])
                    .map_err(Error::cluster)?;
            }
            Ok(saved.map(|Saved { terms, checkpoint }| (terms, Arc::new(checkpoint))))
        })?;
        let mut plan = self.plan.clone();
        if let Some((terms, checkpoint)) = resumed {
            terms.adopt(&mut plan.settings);
            plan.resume = Some(checkpoint);
        }
        let (Checkpoints { every_steps, every_minutes, .. }, run) = (self.trainer.checkpoints, self.clone());
        plan.saving = self.trainer.out.as_ref().map(|_| Saving {
            every_steps,
            every: every_minutes.and_then(|minutes| Duration::try_from_secs_f64(60.0 * minutes).ok()),
            sink: Arc::new(move |snapshot| run.recorder.lock().unwrap().snapshot(snapshot)),
        });
        Ok(plan)
    }

    /// Only process 0 uses these, so having them elsewhere alone is a mistake.
    fn check_leader_has_the_paths(&self, process: &Process) -> Result<()> {
        let given = [self.trainer.out.is_some(), self.plan.settings.init_weights.is_some()];
        let all = process.all_gather("paths", given.map(u8::from).to_vec().into())?;
        for (at, flag) in ["--out", "--init-weights"].into_iter().enumerate() {
            if let Some(peer @ 1..) = all.iter().position(|given| given.get(at) == Some(&1)) {
                return Err(Error::settings(format!(
                    "process {peer} has {flag}, but only process 0 uses it; give it there"
                )));
            }
        }
        Ok(())
    }

    fn begin(&self, plan: Plan, process: &Arc<Process>) -> Result<CatchSignals> {
        let (mut recorder, start) = (self.recorder.lock().unwrap(), plan.start());
        (recorder.steps, recorder.logged_epochs) = (start.steps, start.cursor.epoch);
        if start.evaluates && start.cursor.ends_epoch && self.held_out.is_some() {
            recorder.evaluated_at.insert(start.cursor.epoch, start.steps);
        }
        if let Some(claim) = self.claim.lock().unwrap().take() {
            let (store, terms) = (claim.store.clone(), Terms::of(&plan, self.trainer.recipe.describe()));
            recorder.directory = Some(claim.begin(&self.about(&plan, process.layout), &start)?);
            recorder.saver = Some(Saver::start(process, store, terms, self.trainer.checkpoints.keep));
        }
        if process.layout.process == 0 && !self.trainer.quiet {
            recorder.display = Some(Display::new(&plan, self.trainer.out.clone(), &self.warnings));
        }
        Ok(CatchSignals::new())
    }

    fn about(&self, plan: &Plan, layout: Layout) -> Value {
        let (mut settings, recipe) = (plan.resolved(), &self.trainer.recipe);
        settings["lr"] = json!(plan.settings.lr.unwrap_or(recipe.main().learning_rate()));
        settings["program"] = json!(plan.settings.own);
        settings["optimizer"] = json!(recipe.describe());
        settings["init_weights"] =
            json!(plan.settings.init_weights.as_ref().map(|file| file.to_string_lossy()));
        json!({
            "format": FORMAT,
            "versions": {"epochflow": env!("CARGO_PKG_VERSION"), "libtorch": LIBTORCH_VERSION},
            "command": std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>(),
            "settings": settings,
            "cluster": {
                "processes": layout.processes,
                "workers_per_process": layout.workers,
                "threads_per_worker": plan.threads(layout.workers_on_host),
            },
            "open_seconds": self.open_seconds,
            "manifest": plan.manifest.to_json(),
        })
    }

    fn recording<T>(
        self: &Arc<Self>,
        records: bool,
        process: &Arc<Process>,
        record: fn(&mut Recorder, &T) -> Result<()>,
    ) -> impl Fn(&T) + use<T> {
        let (run, process) = (self.clone(), process.clone());
        move |item| {
            if records {
                let result = record(&mut run.recorder.lock().unwrap(), item);
                process.or_abort(result);
            }
        }
    }
}

/// Lets the saver's thread end when the worker does, however that is.
struct StopSaver<'a>(&'a Run);

impl Drop for StopSaver<'_> {
    fn drop(&mut self) {
        self.0.recorder.lock().unwrap_or_else(PoisonError::into_inner).saver = None;
    }
}

fn check_flags(trainer: &Trainer) -> Result<()> {
    let (settings, Checkpoints { resume, every_steps, every_minutes, keep }) =
        (&trainer.pipeline.settings, trainer.checkpoints);
    let writing = [
        ("--log-samples", settings.log_samples),
        ("--resume", resume),
        ("--checkpoint-every", every_steps.is_some()),
        ("--checkpoint-minutes", every_minutes.is_some()),
    ];
    if let Some((flag, _)) = writing.iter().find(|(_, given)| *given && trainer.out.is_none()) {
        return Err(Error::settings(format!("{flag} needs a run directory; give --out too")));
    }
    let amounts = [
        ("--checkpoint-every", every_steps.unwrap_or(1) as f64),
        ("--checkpoint-minutes", every_minutes.unwrap_or(1.0)),
        ("--keep-checkpoints", keep as f64),
    ];
    if let Some((flag, amount)) = amounts.iter().find(|(_, amount)| amount.is_nan() || *amount <= 0.0) {
        return Err(Error::settings(format!("{flag} is {amount}; choose a number above 0")));
    }
    if !settings.new_weights.is_empty() && settings.init_weights.is_none() {
        return Err(Error::settings("--new-weights names exceptions to a file; give --init-weights too"));
    }
    Ok(())
}
