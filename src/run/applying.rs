//! `--evaluate` and `--predict`: a saved model on held-out data, with no training.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Mutex;

use serde_json::Value;

use super::predictions::Predictions;
use super::scoring::score;
use super::{Report, Trainer, checks, directory, display};
use crate::cluster::{Layout, Process};
use crate::operators::{Plan, Purpose, Settings};
use crate::{Cluster, Error, Result};

pub(super) fn run(trainer: Trainer, purpose: Purpose, cluster: &Cluster) -> Result<Report> {
    let layout = cluster.layout()?;
    let (plan, _lock, predictions) =
        prepare(&trainer, purpose, layout).map_err(|error| cluster.abandon(error))?;
    let out = trainer.out.clone().filter(|_| layout.process == 0);
    let warnings = [checks::layout_warnings(layout), plan.warnings()].concat();
    let speaks = layout.process == 0 && !trainer.quiet;
    let say = move |text: String| {
        if speaks {
            let _ = writeln!(std::io::stderr(), "{}", display::one_line(&text));
        }
    };
    warnings.iter().for_each(|warning| say(format!("warning: {warning}")));

    let (predicts, predictions) = (matches!(plan.purpose, Purpose::Predict { .. }), Mutex::new(predictions));
    let results = cluster.execute(move |worker| {
        checks::leader_has_the_paths(
            &trainer,
            &Process::of(worker).expect("the cluster started this worker"),
        )?;
        let leads = worker.index() == 0;
        let files = predictions.lock().unwrap().take_if(|_| leads);
        let (evaluation, weights) = score(worker, &trainer, trainer.phases.len() - 1, &plan, files)?;
        if leads && predicts {
            say(format!("wrote {} predictions", evaluation.rows));
        } else if leads {
            out.as_ref().map_or(Ok(()), |out| directory::write_evaluation(out, &evaluation))?;
            say(display::evaluation(&evaluation));
        }
        Ok((evaluation, weights))
    });
    let (evaluation, weights) = results?.swap_remove(0);
    let evaluations = if predicts { Vec::new() } else { vec![evaluation] };
    Ok(Report { epochs: Vec::new(), evaluations, weights, warnings, steps: 0 })
}

fn prepare(
    trainer: &Trainer,
    purpose: Purpose,
    layout: Layout,
) -> Result<(Plan, Option<File>, Option<Predictions>)> {
    let predicts = matches!(purpose, Purpose::Predict { .. });
    let plan = trainer.last().open_held_out(purpose)?;
    let mut plan =
        plan.ok_or_else(|| Error::settings("there are no rows to run the model on; give --eval"))?;
    if layout.process > 0 {
        return Ok((plan, None, None));
    }
    let saved = trainer.out.as_ref().map(|out| out.join(directory::MODEL));
    if trainer.settings().init_weights.is_some() && saved.as_ref().is_some_and(|model| model.exists()) {
        return Err(Error::settings(
            "--out holds a model of its own; leave out --init-weights, or choose another --out",
        ));
    }
    plan.settings.init_weights = trainer.settings().init_weights.clone().or(saved);
    if plan.settings.init_weights.is_none() || (predicts && trainer.out.is_none()) {
        return Err(Error::settings(
            "give --out, the run directory that holds the model and takes the results",
        ));
    }
    // A checkpoint's weights are three levels below their run.
    let mut above = plan.settings.init_weights.iter().flat_map(|file| file.ancestors().skip(1).take(3));
    above
        .find(|folder| folder.join(directory::RUN).exists())
        .map_or(Ok(()), |run| check_split(run, &plan.settings))?;
    if let Some(out) = trainer.out.as_ref().filter(|out| out.join(directory::UNFINISHED).exists()) {
        return Err(Error::settings(format!(
            "the run in {out:?} has not ended; finish it with --resume, or give a checkpoint's weights.safetensors as --init-weights and another --out"
        )));
    }
    let lock = trainer.out.as_deref().map(directory::lock).transpose()?;
    let predictions = trainer.out.as_deref().filter(|_| predicts).map(Predictions::create).transpose()?;
    Ok((plan, lock, predictions))
}

/// Another seed or fraction would hold out rows that the run has trained on.
fn check_split(out: &Path, settings: &Settings) -> Result<()> {
    let about =
        fs::read(out.join(directory::RUN)).ok().and_then(|text| serde_json::from_slice::<Value>(&text).ok());
    let (Some(about), Some(fraction)) = (about, settings.validation_split) else { return Ok(()) };
    let (seed, trained) = (&about["settings"]["seed"], &about["settings"]["validation_split"]);
    match trained.as_f64() {
        Some(trained) if trained == fraction && *seed == settings.seed => Ok(()),
        Some(_) => Err(Error::settings(format!(
            "this split holds rows that {out:?} was trained on; give --seed {seed} --validation-split {trained}, or --eval"
        ))),
        None => Err(Error::settings(format!("{out:?} was trained with no validation split; give --eval"))),
    }
}
