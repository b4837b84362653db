//! Runs a trainer: opens the data and the run directory, and builds the dataflow on each worker.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::json;
use timely::dataflow::operators::Inspect;
use timely::worker::Worker;

use super::directory::Directory;
use super::display::Display;
use super::{Report, Trainer};
use crate::cluster::{Layout, Process};
use crate::nn::Weights;
use crate::operators::{Epoch, Flow, Plan, Step};
use crate::{Cluster, Error, Result};

/// What the first worker of a process keeps of the run.
struct Recorder {
    directory: Option<Directory>,
    display: Option<Display>,
    epochs: Vec<Epoch>,
}

pub(super) fn run(trainer: Trainer, cluster: &Cluster) -> Result<Report> {
    let (plan, recorder) = prepare(&trainer, cluster.layout()?).map_err(|error| cluster.abandon(error))?;
    let (warnings, recorder) = (plan.warnings(), Arc::new(Mutex::new(recorder)));
    let shared = recorder.clone();
    let outcome = cluster.execute(move |worker| work(worker, &trainer, &plan, &shared));

    let mut recorder = recorder.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    // Lets go of the directory's lock and of the terminal, whatever threads are left.
    let (_directory, display) = (recorder.directory.take(), recorder.display.take());
    let weights = outcome?.swap_remove(0);
    if let Some(display) = display {
        display.finish(&recorder.epochs);
    }
    Ok(Report { epochs: std::mem::take(&mut recorder.epochs), weights, warnings })
}

fn prepare(trainer: &Trainer, layout: Layout) -> Result<(Plan, Recorder)> {
    let (started, settings) = (Instant::now(), &trainer.pipeline.settings);
    let leads = layout.process == 0;
    if leads && settings.log_samples && trainer.out.is_none() {
        return Err(Error::settings("--log-samples has nowhere to write; give --out too"));
    }
    if leads && !settings.new_weights.is_empty() && settings.init_weights.is_none() {
        return Err(Error::settings("--new-weights names exceptions to a file; give --init-weights too"));
    }
    let plan = Plan { settings: settings.clone(), ..Plan::new(trainer.pipeline.source.clone())? };
    plan.check()?;
    if plan.rows() == 0 {
        return Err(Error::data("the training data has no rows; check the path"));
    }

    let mut recorder = Recorder { directory: None, display: None, epochs: Vec::new() };
    if let Some(path) = trainer.out.as_ref().filter(|_| leads) {
        let mut recorded = plan.resolved();
        recorded["lr"] = json!(settings.lr.unwrap_or(trainer.optimizer.learning_rate()));
        recorded["optimizer"] = json!(format!("{:?}", trainer.optimizer));
        recorded["init_weights"] = json!(settings.init_weights.as_ref().map(|file| file.to_string_lossy()));
        let about = json!({
            "versions": {"epochflow": env!("CARGO_PKG_VERSION"), "libtorch": crate::device::LIBTORCH_VERSION},
            "command": std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>(),
            "settings": recorded,
            "cluster": {
                "processes": layout.processes,
                "workers_per_process": layout.workers,
                "threads_per_worker": plan.threads(layout.workers_on_host),
            },
            "open_seconds": started.elapsed().as_secs_f64(),
            "manifest": plan.manifest.to_json(),
        });
        recorder.directory = Some(Directory::create(path, about, settings.log_samples)?);
    }
    if leads && !trainer.quiet {
        recorder.display = Some(Display::new(&plan, trainer.out.clone()));
    }
    Ok((plan, recorder))
}

fn work(
    worker: &mut Worker,
    trainer: &Trainer,
    plan: &Plan,
    recorder: &Arc<Mutex<Recorder>>,
) -> Result<Weights> {
    let process = Process::of(worker).expect("the cluster started this worker");
    let records = worker.index().is_multiple_of(process.layout.workers);
    let weights = worker.dataflow::<u64, _, _>(|scope| {
        let on_step = recording(records, recorder, &process, Recorder::step);
        let outputs = Flow::build(scope, plan, |flow| {
            (trainer.learner)(trainer.pipeline.wire(flow), flow).inspect(on_step)
        });
        outputs.epochs.inspect(recording(records, recorder, &process, Recorder::epoch));
        outputs.weights
    });
    while worker.has_dataflows() {
        worker.step_or_park(None);
    }
    if records && let Some(directory) = &mut recorder.lock().unwrap().directory {
        directory.finish(&weights)?;
    }
    Ok(weights)
}

fn recording<T>(
    records: bool,
    recorder: &Arc<Mutex<Recorder>>,
    process: &Arc<Process>,
    record: fn(&mut Recorder, &T) -> Result<()>,
) -> impl Fn(&T) + use<T> {
    let (recorder, process) = (recorder.clone(), process.clone());
    move |item| {
        if records {
            let result = record(&mut recorder.lock().unwrap(), item);
            process.or_abort(result);
        }
    }
}

impl Recorder {
    fn step(&mut self, step: &Step) -> Result<()> {
        self.display.iter_mut().for_each(|display| display.step(step));
        self.directory.as_mut().map_or(Ok(()), |directory| directory.step(step))
    }

    fn epoch(&mut self, epoch: &Epoch) -> Result<()> {
        self.epochs.push(epoch.clone());
        self.display.iter_mut().for_each(|display| display.epoch(epoch));
        self.directory.as_mut().map_or(Ok(()), |directory| directory.epoch(epoch))
    }
}
