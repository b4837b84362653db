//! `--evaluate` and `--predict`: a saved model on held-out data, with no training.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::opening::patiently;
use super::predictions::PredictionFiles;
use super::scoring::score;
use super::{Flags, Report, Trainer, checks, directory, display};
use crate::cluster::{Process, Topology};
use crate::data::{Fitted, Lineage};
use crate::operators::{Purpose, Settings};
use crate::{Error, Result, Source};

/// Process 0's.
struct Prepared {
    model: PathBuf,
    fitted: Arc<Fitted>,
    columns: Vec<String>,
    warnings: Vec<String>,
    predictions: Mutex<Option<PredictionFiles>>,
    _lock: Option<File>,
}

pub(super) fn run(trainer: Trainer, flags: &Flags) -> Result<Report> {
    let (cluster, predicts) = (&flags.cluster, !flags.evaluate);
    let purpose = if predicts { Purpose::Predict { keys: flags.keys.clone() } } else { Purpose::Evaluate };
    let topology = cluster.topology()?;
    let prepared = prepare(&trainer, flags, topology).map_err(|error| cluster.abandon(error))?;
    let speaks = topology.process == 0 && !trainer.quiet;
    let say = move |text: String| {
        if speaks {
            let _ = writeln!(std::io::stderr(), "{}", display::one_line(&text));
        }
    };
    let results = cluster.execute(move |worker| {
        let (process, leads) =
            (Process::of(worker).expect("the cluster started this worker"), worker.index() == 0);
        checks::leader_has_the_paths(&trainer, &process)?;
        let (fitted, columns) = process.broadcast("fitted", || {
            prepared.as_ref().map(|one| (one.fitted.clone(), one.columns.clone())).unwrap_or_default()
        })?;
        let (phase, classes) = (trainer.phases.len() - 1, fitted.classes.values().next_back().cloned());
        let open = || {
            trainer.last().open_held_out(held_out(&trainer), purpose.clone(), Lineage { classes, columns })
        };
        let mut plan = process.share("data", || patiently(&trainer, &process, open))?;
        (plan.fitted, plan.settings.init_weights) = (fitted, prepared.as_ref().map(|one| one.model.clone()));
        plan.settings.takes_whole_model = trainer.settings().init_weights.is_none();
        let changed = prepared.as_ref().map(|one| one.warnings.clone()).unwrap_or_default();
        let mut warnings = [checks::topology_warnings(topology), plan.warnings(), changed].concat();
        warnings.iter().filter(|_| leads).for_each(|warning| say(format!("warning: {warning}")));

        let files = prepared.as_ref().and_then(|one| one.predictions.lock().unwrap().take_if(|_| leads));
        let (evaluation, weights) = score(worker, &trainer, phase, &plan, files)?;
        for warning in evaluation.warnings().filter(|_| leads) {
            say(format!("warning: {warning}"));
            warnings.push(warning);
        }
        if leads && predicts {
            say(format!("wrote {} predictions", evaluation.predictions));
        } else if leads {
            trainer.out.as_ref().map_or(Ok(()), |out| directory::write_evaluation(out, &evaluation))?;
            say(display::evaluation("evaluation", &evaluation));
        }
        let evaluations = if predicts { Vec::new() } else { vec![evaluation] };
        Ok(Report { epochs: Vec::new(), evaluations, weights, warnings, steps: 0 })
    });
    Ok(results?.swap_remove(0))
}

/// `None` leaves the validation split.
fn held_out(trainer: &Trainer) -> Option<&Source> {
    trainer.last().test.as_ref().or(trainer.last().held_out.as_ref())
}

fn prepare(trainer: &Trainer, flags: &Flags, topology: Topology) -> Result<Option<Prepared>> {
    if !flags.eval.is_empty() && !flags.test.is_empty() {
        return Err(Error::settings("without training there is one set of rows; give --eval or --test"));
    }
    let predicts = !flags.evaluate;
    let split = trainer.settings().validation_split.map(|_| &trainer.last().pipeline.source);
    let nothing = || Error::settings("there are no rows to run the model on; give --eval");
    held_out(trainer).or(split).ok_or_else(nothing)?.check()?;
    if topology.process > 0 {
        return Ok(None);
    }
    let (saved, given) =
        (trainer.out.as_ref().map(|out| out.join(directory::MODEL)), trainer.settings().init_weights.clone());
    if given.is_some() && saved.as_ref().is_some_and(|model| model.exists()) {
        return Err(Error::settings(
            "--out holds a model of its own; leave out --init-weights, or choose another --out",
        ));
    }
    let model = given.or(saved).filter(|_| !predicts || trainer.out.is_some());
    let model = model.ok_or_else(|| {
        Error::settings("give --out, the run directory that holds the model and takes the results")
    })?;
    let run = directory::run_of(&model);
    run.as_ref()
        .filter(|_| held_out(trainer).is_none())
        .map_or(Ok(()), |(run, about)| check_split(run, about, trainer.settings()))?;
    if let Some(out) = trainer.out.as_ref().filter(|out| out.join(directory::UNFINISHED).exists()) {
        return Err(Error::settings(format!(
            "the run in {out:?} has not ended; finish it with --resume, or give a checkpoint's \
             weights.safetensors as --init-weights and another --out"
        )));
    }
    let fitted = Arc::new(Fitted::load(&model)?);
    let _lock = trainer.out.as_deref().map(directory::lock).transpose()?;
    let predictions = trainer
        .out
        .as_deref()
        .filter(|_| predicts)
        .map(|out| PredictionFiles::create(out, trainer.reshape.clone(), flags.replace_predictions))
        .transpose()?;
    Ok(Some(Prepared {
        warnings: run
            .as_ref()
            .map(|(_, about)| changed_settings(about, trainer.settings()))
            .unwrap_or_default(),
        columns: run.map(|(_, about)| directory::columns_in(&about)).unwrap_or_default(),
        model,
        fitted,
        predictions: Mutex::new(predictions),
        _lock,
    }))
}

/// Another seed or fraction would hold out rows that the run has trained on.
fn check_split(out: &Path, about: &Value, settings: &Settings) -> Result<()> {
    let Some(fraction) = settings.validation_split else { return Ok(()) };
    let (seed, trained) = (&about["settings"]["seed"], &about["settings"]["validation_split"]);
    match trained.as_f64() {
        Some(trained) if trained == fraction && *seed == settings.seed => Ok(()),
        Some(_) => Err(Error::settings(format!(
            "this split holds rows that {out:?} was trained on; give --seed {seed} --validation-split {trained}, or --eval"
        ))),
        None => Err(Error::settings(format!("{out:?} was trained with no validation split; give --eval"))),
    }
}

/// Of the program's own.
fn changed_settings(about: &Value, settings: &Settings) -> Vec<String> {
    let change = |(name, now): (&String, &String)| {
        let trained = about["settings"]["program"][name].as_str().filter(|trained| trained != now)?;
        Some(format!("{name} was {trained} in training, and is now {now}"))
    };
    settings.own.iter().filter_map(change).collect()
}
