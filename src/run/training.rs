//! Runs a trainer: opens the data and the run directory, and sets each worker to its part.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use serde_json::{Value, json};
use timely::worker::Worker;

use super::callbacks::Setup;
use super::crew::Crew;
use super::directory::Claim;
use super::display::Display;
use super::leader::Leader;
use super::phase::Plans;
use super::saver::Saver;
use super::store::Saved;
use super::terms::Terms;
use super::{Report, Trainer, checks};
use crate::cluster::{Layout, Process};
use crate::device::{CatchSignals, LIBTORCH_VERSION};
use crate::operators::{Checkpoint, Plan, refusal};
use crate::{Cluster, Error, Result};

/// The version of the run directory's layout, in `run.json`.
const FORMAT: u64 = 1;

/// What a process's workers share.
struct Run {
    trainer: Trainer,
    plans: Vec<Plans>,
    warnings: Vec<String>,
    open_seconds: f64,
    /// Both are process 0's, until its first worker takes them.
    claim: Mutex<Option<Claim>>,
    saved: Mutex<Option<Saved>>,
}

pub(super) fn run(trainer: Trainer, cluster: &Cluster) -> Result<Report> {
    let run = Arc::new(Run::prepare(trainer, cluster.layout()?).map_err(|error| cluster.abandon(error))?);
    let shared = run.clone();
    let outcome = cluster.execute(move |worker| shared.work(worker));
    drop(run.claim.lock().unwrap_or_else(PoisonError::into_inner).take());
    let (report, interruption) = outcome?.swap_remove(0);
    interruption.map_or(Ok(report), Err)
}

impl Run {
    fn prepare(mut trainer: Trainer, layout: Layout) -> Result<Self> {
        let (started, leads) = (Instant::now(), layout.process == 0);
        if leads {
            checks::training_flags(&trainer)?;
        }
        let opened = trainer
            .phases
            .iter()
            .enumerate()
            .map(|(at, phase)| phase.open().map_err(|error| trainer.in_phase(at, error)));
        let mut plans = opened.collect::<Result<Vec<_>>>()?;

        let (out, mut warnings) = (trainer.out.as_ref().filter(|_| leads), checks::layout_warnings(layout));
        let claimed =
            out.map(|path| Claim::new(path, trainer.checkpoints.resume, &mut warnings)).transpose()?;
        let (claim, saved) = claimed.map_or((None, None), |(claim, saved)| (Some(claim), saved));
        if let Some(Saved { terms, checkpoint, .. }) = &saved {
            let at = checkpoint.state.origin.phase as usize;
            let gone = || {
                refusal(format!("the checkpoint is in phase {at}, counted from 0, which the program lacks"))
            };
            trainer.phases.get(at).ok_or_else(gone)?;
            trainer.checkpoints.keep = trainer.checkpoints.keep.or(terms.keep);
            terms.adopt(&mut plans, at);
            warnings.extend(terms.check(&Terms::of(
                &Plan { origin: checkpoint.state.origin, ..plans[at].training.clone() },
                &plans,
                &trainer,
            ))?);
        }
        warnings
            .extend(plans.iter().flat_map(|plans| plans.training.warnings()).chain(checks::leaks(&plans)));
        let (claim, saved, open_seconds) =
            (Mutex::new(claim), Mutex::new(saved), started.elapsed().as_secs_f64());
        Ok(Self { trainer, plans, warnings, open_seconds, claim, saved })
    }

    /// Gives the error of a signal apart, since that run has ended in good order.
    fn work(&self, worker: &mut Worker) -> Result<(Report, Option<Error>)> {
        let (process, leads) =
            (Process::of(worker).expect("the cluster started this worker"), worker.index() == 0);
        let (plans, phase) = self.plans_to_follow(&process)?;
        let mut crew = Crew::new(worker, &self.trainer, plans, phase);
        let _signals = CatchSignals::new();
        let interruption = if leads { self.lead(&mut crew) } else { crew.follow() }?;
        Ok((crew.report(), interruption))
    }

    /// With process 0's checkpoint and the settings that this fills in; and the phase to begin in.
    fn plans_to_follow(&self, process: &Process) -> Result<(Vec<Plans>, usize)> {
        checks::leader_has_the_paths(&self.trainer, process)?;
        let resumed: Option<(Terms, Arc<Checkpoint>)> = process.broadcast("checkpoint", || {
            let saved = self.saved.lock().unwrap();
            saved.as_ref().map(|saved| (saved.terms.clone(), Arc::new(saved.checkpoint.clone())))
        })?;
        let count = [("the number of phases".to_owned(), self.plans.len().to_string())];
        process.share("phases", || process.agree("phases", &count))?;

        let (mut plans, mut phase) = (self.plans.clone(), 0);
        if let Some((terms, checkpoint)) = resumed {
            phase = checkpoint.state.origin.phase as usize;
            terms.adopt(&mut plans, phase);
            plans[phase].training.origin = checkpoint.state.origin;
            plans[phase].training.resume = Some(checkpoint);
        }
        for (at, plans) in plans.iter().enumerate().skip(phase) {
            let (topic, mut terms) = (format!("phase {at}"), plans.training.terms());
            terms.extend(
                plans.held_out.iter().map(|plan| ("the evaluation data".to_owned(), plan.describe_data())),
            );
            process
                .share(&topic, || process.agree(&topic, &terms))
                .map_err(|error| self.trainer.in_phase(at, error))?;
        }
        Ok((plans, phase))
    }

    /// Only now is it certain that the checkpoint fits, and that the directory may be changed.
    fn lead(&self, crew: &mut Crew) -> Result<Option<Error>> {
        let names: Vec<_> = crew.training.weights.parameters().iter().map(|one| one.name.as_str()).collect();
        let callbacks = std::mem::take(&mut *self.trainer.callbacks.lock().unwrap());
        for (at, phase) in self.trainer.phases.iter().enumerate() {
            let setup = Setup {
                evaluates: crew.plans[at].held_out.is_some(),
                saves: self.trainer.out.is_some(),
                metrics: crew.training.weights.meters().iter().map(|meter| meter.name.clone()).collect(),
            };
            phase
                .recipe
                .assign(&names)
                .and(callbacks[at].check(&setup))
                .map_err(|error| self.trainer.in_phase(at, error))?;
        }
        let (course, kept) =
            self.saved.lock().unwrap().take().map(|saved| (saved.course, saved.kept)).unzip();
        crew.kept = kept.flatten();

        let mut saver = None;
        if let Some(claim) = self.claim.lock().unwrap().take() {
            let store = claim.store.clone();
            let directory =
                claim.begin(&self.about(crew), &crew.training.plan.standing(), course.as_ref())?;
            crew.recorder.borrow_mut().directory = Some(directory);
            saver = Some(Saver::start(&crew.process, store, self.trainer.checkpoints.keep.unwrap_or(2)));
        }
        if !self.trainer.quiet {
            crew.recorder.borrow_mut().display = Some(Display::new(self.trainer.out.clone()));
        }
        self.warnings.iter().for_each(|warning| crew.warn(warning.clone()));
        Leader::new(crew, callbacks, course, saver).lead()
    }

    /// The last phase stands at the top, where the flags act.
    fn about(&self, crew: &Crew) -> Value {
        let phases = crew.plans.iter().zip(&self.trainer.phases).map(
            |(Plans { training: plan, intervals, .. }, phase)| {
                let mut settings = plan.resolved();
                settings["lr"] = json!(plan.settings.lr.unwrap_or(phase.recipe.main().learning_rate()));
                settings["eval_every"] = json!(intervals.steps);
                settings["eval_epochs"] = json!(intervals.epochs);
                settings["program"] = json!(plan.settings.own);
                settings["optimizer"] = json!(phase.recipe.describe());
                settings["init_weights"] =
                    json!(plan.settings.init_weights.as_ref().map(|file| file.to_string_lossy()));
                json!({"settings": settings, "manifest": plan.manifest.to_json()})
            },
        );
        let (mut phases, layout): (Vec<_>, _) = (phases.collect(), crew.process.layout);
        let last = phases.pop().expect("a run has a phase");
        json!({
            "format": FORMAT,
            "versions": {"epochflow": env!("CARGO_PKG_VERSION"), "libtorch": LIBTORCH_VERSION},
            "command": std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>(),
            "settings": last["settings"],
            "cluster": {
                "processes": layout.processes,
                "workers_per_process": layout.workers,
                "threads_per_worker": crew.training.plan.threads(layout.workers_on_host),
            },
            "open_seconds": self.open_seconds,
            "manifest": last["manifest"],
            "earlier_phases": phases,
        })
    }
}
