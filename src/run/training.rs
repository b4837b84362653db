//! Runs a trainer: opens the data and the run directory, and sets each worker to its part.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::{Value, json};
use timely::worker::Worker;

use super::callbacks::Setup;
use super::crew::Crew;
use super::directory::{self, Claim, FORMAT};
use super::display::Display;
use super::leader::Leader;
use super::opening::{Opened, Start};
use super::phase::Plans;
use super::saver::Saver;
use super::store::Saved;
use super::{Report, Trainer, checks, fitting};
use crate::cluster::launched::{Launch, Notice};
use crate::cluster::signals::CatchSignals;
use crate::cluster::{Process, Topology};
use crate::device::LIBTORCH_VERSION;
use crate::error::without_secrets;
use crate::{Cluster, Error, Result};

/// What a process's workers share.
struct Run {
    trainer: Trainer,
    warnings: Vec<String>,
    is_launched: bool,
    /// The run directory has been changed.
    begun: AtomicBool,
    /// These are process 0's, until its workers take them.
    start: Mutex<Option<Start>>,
    claim: Mutex<Option<Claim>>,
    saved: Mutex<Option<Saved>>,
}

pub(super) fn run(trainer: Trainer, cluster: &Cluster) -> Result<Report> {
    let run = Arc::new(
        Run::prepare(trainer, cluster.topology()?, cluster.launch())
            .map_err(|error| cluster.abandon(error))?,
    );
    let shared = run.clone();
    let outcome = cluster.execute(move |worker| shared.work(worker));
    drop(run.claim.lock().unwrap_or_else(PoisonError::into_inner).take());
    if let (Err(error), Some(out)) = (&outcome, run.trainer.out.as_ref().filter(|_| run.begun.load(Relaxed)))
    {
        directory::note_failure(out, error);
    }
    let (report, interruption) = outcome?.swap_remove(0);
    interruption.map_or(Ok(report), Err)
}

impl Run {
    fn prepare(mut trainer: Trainer, topology: Topology, launch: Option<Launch>) -> Result<Self> {
        let leads = topology.process == 0;
        let is_restart = launch.is_some_and(|launch| launch.saved.is_some());
        trainer.checkpoints.resume |= is_restart && trainer.out.is_some();
        if leads {
            checks::training_flags(&trainer)?;
        }
        trainer
            .phases
            .iter()
            .enumerate()
            .try_for_each(|(at, phase)| phase.check().map_err(|error| trainer.in_phase(at, error)))?;
        let (out, mut warnings) =
            (trainer.out.as_ref().filter(|_| leads), checks::topology_warnings(topology));
        warnings.extend(
            (is_restart && out.is_none())
                .then(|| "with no --out, a restart begins at the first step".to_owned()),
        );
        out.filter(|_| is_restart).into_iter().for_each(|out| directory::wait_for_lock(out));
        let claimed = out
            .map(|path| {
                Claim::new(
                    path,
                    trainer.checkpoints.resume,
                    trainer.checkpoint_store.as_deref(),
                    &mut warnings,
                )
            })
            .transpose()?;
        let (claim, saved) = claimed.map_or((None, None), |(claim, saved)| (Some(claim), saved));
        if let Some(launch) = launch.filter(|_| leads) {
            let found = saved.as_ref().map(|saved| saved.checkpoint.state.standing.steps);
            checks::still_has_its_run(&trainer, launch, found)?;
            Notice::Saved(found.unwrap_or(0)).send();
        }
        trainer.checkpoints.keep =
            trainer.checkpoints.keep.or(saved.as_ref().and_then(|saved| saved.terms.keep));
        let start = Mutex::new(leads.then(|| Start::new(&trainer, saved.as_ref())).transpose()?);
        Ok(Self {
            trainer,
            warnings,
            is_launched: launch.is_some(),
            begun: AtomicBool::new(false),
            start,
            claim: Mutex::new(claim),
            saved: Mutex::new(saved),
        })
    }

    /// Gives the error of a signal apart, since that run has ended in good order.
    fn work(&self, worker: &mut Worker) -> Result<(Report, Option<Error>)> {
        let (process, leads) =
            (Process::of(worker).expect("the cluster started this worker"), worker.index() == 0);
        checks::leader_has_the_paths(&self.trainer, &process)?;
        let start =
            process.broadcast("start", || self.start.lock().unwrap().take())?.expect("process 0 has it");
        let Opened { mut plans, phase, mut warnings, seconds } =
            process.share("data", || start.open(&self.trainer, &process))?;
        warnings.extend(fitting::fit(worker, &self.trainer, &mut plans, start)?);

        let mut crew = Crew::new(worker, &self.trainer, plans, phase);
        let _signals = CatchSignals::new();
        let interruption = if leads { self.lead(&mut crew, warnings, seconds) } else { crew.follow() }?;
        Ok((crew.report(), interruption))
    }

    /// Only now is it certain that the checkpoint fits, and that the directory may be changed.
    fn lead(&self, crew: &mut Crew, warnings: Vec<String>, open_seconds: f64) -> Result<Option<Error>> {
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
        if let Some(mut claim) = self.claim.lock().unwrap().take() {
            let (store, mirror) = (claim.store.clone(), claim.mirror.take());
            let directory = claim.begin(
                &self.about(crew, open_seconds),
                &crew.training.plan.standing(),
                course.as_ref(),
            )?;
            self.begun.store(true, Relaxed);
            crew.recorder.borrow_mut().directory = Some(directory);
            saver = Some(Saver::start(
                &crew.process,
                store,
                mirror,
                self.is_launched,
                self.trainer.checkpoints.keep.unwrap_or(2),
            ));
        }
        if !self.trainer.quiet {
            crew.recorder.borrow_mut().display = Some(Display::new(self.trainer.out.clone()));
        }
        self.warnings.iter().chain(&warnings).for_each(|warning| crew.warn(warning.clone()));
        Leader::new(crew, callbacks, course, saver).lead()
    }

    /// The last phase stands at the top, where the flags act.
    fn about(&self, crew: &Crew, open_seconds: f64) -> Value {
        let phases = crew.plans.iter().zip(&self.trainer.phases).map(
            |(Plans { training: plan, intervals, .. }, phase)| {
                let mut settings = plan.resolved();
                settings["lr"] = json!(plan.settings.lr.unwrap_or(phase.recipe.main().learning_rate()));
                settings["eval_every"] = json!(intervals.steps);
                settings["eval_every_epochs"] = json!(intervals.epochs);
                settings["program"] = json!(plan.settings.own);
                settings["optimizer"] = json!(phase.recipe.describe());
                settings["init_weights"] =
                    json!(plan.settings.init_weights.as_ref().map(|file| file.to_string_lossy()));
                json!({"settings": settings, "manifest": plan.manifest.to_json()})
            },
        );
        let (mut phases, topology): (Vec<_>, _) = (phases.collect(), crew.process.topology);
        let last = phases.pop().expect("a run has a phase");
        json!({
            "format": FORMAT,
            "versions": {"epochflow": env!("CARGO_PKG_VERSION"), "libtorch": LIBTORCH_VERSION},
            "command": std::env::args_os().map(|word| without_secrets(&word.to_string_lossy())).collect::<Vec<_>>(),
            "settings": last["settings"],
            "cluster": {
                "processes": topology.processes,
                "workers_per_process": topology.workers,
                "threads_per_worker": crew.training.plan.threads(topology.workers_on_host),
            },
            "open_seconds": open_seconds,
            "manifest": last["manifest"],
            "earlier_phases": phases,
        })
    }
}
