//! A training run: opens the run directory and the data, and starts each worker's loop.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use timely::worker::Worker;

use super::claim::Claim;
use super::coordinator::Coordinator;
use super::opening::Start;
use super::run_json::run_json;
use super::worker_loop::WorkerLoop;
use super::{checks, fitting, mixtures};
use crate::cluster::launched::{Launch, Notice};
use crate::cluster::{Topology, WorkerContext};
use crate::device::CatchSignals;
use crate::nn::KeptWeights;
use crate::plan::Purpose;
use crate::run::api::{Report, Trainer};
use crate::run::checkpoint::Saver;
use crate::run::directory::{RunDirectory, run_of};
use crate::run::output::{Display, Recorder, check_pretrained};
use crate::state::DriverState;
use crate::{Cluster, Error, Result};

const DEFAULT_CHECKPOINTS_KEPT: usize = 2;

/// What a process's workers share.
struct Shared {
    trainer: Trainer,
    is_launched: bool,
    /// Only process 0 has these two, until worker 0 takes them.
    start: Mutex<Option<Start>>,
    prepared: Mutex<Option<Prepared>>,
    directory: Option<RunDirectory>,
    has_changed_directory: AtomicBool,
}

/// What the coordinator needs of the time before the processes joined.
struct Prepared {
    claim: Option<Claim>,
    /// The checkpoint's driver state and kept weights.
    resumed: Option<(DriverState, Option<KeptWeights>)>,
    warnings: Vec<String>,
}

pub(super) fn run(trainer: Trainer, cluster: &Cluster) -> Result<Report> {
    let shared = Shared::new(trainer, cluster.topology()?, cluster.launch())
        .map_err(|error| cluster.abandon(error))?;
    let shared = Arc::new(shared);
    let own = shared.clone();
    let outcome = cluster.execute(move |worker| own.work(worker));
    if let Some(directory) = &shared.directory {
        if let Some(error) = outcome.as_ref().err().filter(|_| shared.has_changed_directory.load(Relaxed)) {
            directory.note_failure(error);
        }
        directory.unlock();
    }
    let (report, interruption) = outcome?.swap_remove(0);
    interruption.map_or(Ok(report), Err)
}

impl Shared {
    fn new(mut trainer: Trainer, topology: Topology, launch: Option<Launch>) -> Result<Self> {
        let is_restart = launch.is_some_and(|launch| launch.saved.is_some());
        trainer.checkpoints.resume |= is_restart && trainer.out.is_some();
        if topology.process == 0 {
            checks::training_flags(&trainer)?;
        }
        for (at, phase) in trainer.phases.iter().enumerate() {
            phase.check().map_err(|error| trainer.in_phase(at, error))?;
        }
        let found = if topology.process == 0 { Some(prepare(&mut trainer, topology, launch)?) } else { None };
        let (start, prepared) = found.unzip();
        Ok(Self {
            trainer,
            is_launched: launch.is_some(),
            directory: prepared
                .as_ref()
                .and_then(|prepared| Some(prepared.claim.as_ref()?.directory.clone())),
            start: Mutex::new(start),
            prepared: Mutex::new(prepared),
            has_changed_directory: AtomicBool::new(false),
        })
    }

    /// Returns the error of a signal apart, since that run has ended in good order.
    fn work(&self, worker: &mut Worker) -> Result<(Report, Option<Error>)> {
        let WorkerContext { group, warnings, .. } = WorkerContext::of(worker);
        if group.topology.process == 0 || self.trainer.quiet {
            warnings.hold();
        }
        checks::processes_agree(&self.trainer, &Purpose::Train, &group)?;
        let start =
            group.broadcast(|| Ok(self.start.lock().unwrap().take().expect("process 0 has the start")))?;
        let mut opened = start.open(&self.trainer, &group)?;
        let fitted = fitting::fit(worker, &self.trainer, &opened.plans, &start, &mut opened.warnings)?;
        for (at, plans) in opened.plans.iter_mut().enumerate().skip(start.first_phase()) {
            let warnings =
                mixtures::prepare(worker, &self.trainer.phases[at].pipeline, &mut plans.training, &fitted);
            opened.warnings.extend(warnings.map_err(|error| self.trainer.in_phase(at, error))?);
        }
        let first = start.first_dataflow(&opened.plans, fitted);
        // The checkpoint's files must be closed once the dataflow has loaded them, or pruning frees no space.
        drop(start);

        let mut workers = WorkerLoop::new(worker, &self.trainer, opened.plans, first);
        let _signals = CatchSignals::install();
        let mut recorder = Recorder::default();
        let interruption = match group.rank {
            0 => self.coordinate(&mut workers, &mut recorder, opened.warnings, opened.seconds)?,
            _ => workers.follow()?,
        };
        if group.rank == 0 {
            workers.show_warnings(&mut recorder);
        }
        Ok((workers.into_report(recorder.into_warnings()), interruption))
    }

    /// The directory is first changed here, when it is certain that the checkpoint fits.
    fn coordinate(
        &self,
        workers: &mut WorkerLoop,
        recorder: &mut Recorder,
        data_warnings: Vec<String>,
        open_seconds: f64,
    ) -> Result<Option<Error>> {
        let callbacks = std::mem::take(&mut *self.trainer.callbacks.lock().unwrap());
        checks::phases_fit_the_model(&self.trainer, &workers.plans, &callbacks, &workers.training.weights)?;
        let Prepared { claim, resumed, mut warnings } =
            self.prepared.lock().unwrap().take().expect("process 0 has prepared");
        warnings.extend(checks::sharding_warning(
            workers.trainer,
            &workers.training.weights,
            workers.context.group.topology,
        ));
        warnings.extend(checks::unsaved_warning(workers.trainer, &workers.training.weights));
        let mut saver = None;
        let mut _crash_note = None;
        if let Some(claim) = claim {
            check_pretrained(&claim.directory, &workers.training.weights)?;
            let state = resumed.as_ref().map(|(state, _)| state);
            _crash_note = Some(claim.directory.note_crashes()?);
            let (mut logs, store, mirror) =
                claim.begin(&run_json(workers, open_seconds), &workers.state(), state, &mut warnings)?;
            self.has_changed_directory.store(true, Relaxed);
            let (checksums, _) = logs.for_checkpoint()?;
            recorder.logs = Some(logs);
            let keep = self.trainer.checkpoints.keep.unwrap_or(DEFAULT_CHECKPOINTS_KEPT);
            saver = Some(Saver::start(
                &workers.context.supervisor,
                (store, mirror),
                (checksums, state),
                self.is_launched,
                keep,
            ));
        }
        if !self.trainer.quiet {
            recorder.display = Some(Display::new(self.trainer.out.clone()));
        }
        warnings.into_iter().chain(data_warnings).for_each(|warning| recorder.warn(warning));
        Coordinator::new(workers, recorder, callbacks, saver, resumed).run()
    }
}

/// Locks the run directory and reads its newest checkpoint. Only process 0 does this.
fn prepare(trainer: &mut Trainer, topology: Topology, launch: Option<Launch>) -> Result<(Start, Prepared)> {
    let is_restart = launch.is_some_and(|launch| launch.saved.is_some());
    let mut warnings = checks::topology_warnings(topology);
    let mut claim = None;
    let mut saved = None;
    if let Some(out) = &trainer.out {
        let store = trainer.checkpoint_store.as_deref();
        let claimed = Claim::new(out, trainer.checkpoints.resume, is_restart, store, &mut warnings)?;
        claim = Some(claimed.0);
        saved = claimed.1;
    } else if is_restart {
        warnings.push("with no --out, a restart begins at the first step".to_owned());
    }
    if let Some(launch) = launch {
        let found = saved.as_ref().map(|saved| saved.checkpoint.state.train.steps);
        checks::still_has_its_run(trainer, launch, found)?;
        Notice::Saved(found.unwrap_or(0)).send();
    }
    trainer.checkpoints.keep =
        trainer.checkpoints.keep.or(saved.as_ref().and_then(|saved| saved.config.keep));
    let resumed = saved.as_ref().map(|saved| (saved.driver.clone(), saved.kept_weights.clone()));
    let settings = trainer.settings();
    if let Some((_, run_json)) = settings.init_weights.as_deref().filter(|_| saved.is_none()).and_then(run_of)
    {
        warnings.extend(checks::changed_settings(&run_json, settings, "the run of the initial weights"));
    }
    let start = saved.map_or_else(|| Start::fresh(trainer), |saved| Start::resumed(trainer, saved))?;
    Ok((start, Prepared { claim, resumed, warnings }))
}
