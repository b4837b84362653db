//! Settings that make no sense together, or on this process.

use serde_json::Value;

use super::plans::PhasePlans;
use crate::cluster::launched::Launch;
use crate::cluster::{ProcessGroup, Topology};
use crate::nn::Weights;
use crate::plan::{Plan, Purpose, Settings};
use crate::run::api::{CheckpointSettings, Intervals, Trainer};
use crate::run::callbacks::{CallbackList, Setup};
use crate::state::Evaluation;
use crate::{Error, Result};

pub(super) fn topology_warnings(topology: Topology) -> Vec<String> {
    let unused = "-n is 1, so the hostfile is not used and this process works alone";
    Vec::from_iter(topology.unused_hostfile.then(|| unused.to_owned()))
}

/// Returns a warning if `--shard-tables` has no effect, or loses the result.
pub(super) fn sharding_warning(trainer: &Trainer, weights: &Weights, topology: Topology) -> Option<String> {
    let warning = match weights.sharded_tables() {
        None if trainer.settings().shard_tables => {
            "--shard-tables changes nothing, since the model has no table made by Embedding::new"
        }
        Some(_) if trainer.out.is_none() && topology.processes > 1 => {
            "no process has the sharded tables whole, so they are lost when the run ends; give --out"
        }
        _ => return None,
    };
    Some(warning.to_owned())
}

/// Returns a warning if a fine-tuned model would be lost.
pub(super) fn unsaved_warning(trainer: &Trainer, weights: &Weights) -> Option<String> {
    let is_lost = trainer.out.is_none() && weights.pretrained_files().is_some();
    is_lost.then(|| "the fine-tuned model will not be saved; give --out".to_owned())
}

/// Returns a warning for each of the program's own settings that differs from `run_json`'s. `earlier` names that run.
pub(super) fn changed_settings<'a>(
    run_json: &'a Value,
    settings: &'a Settings,
    earlier: &'a str,
) -> impl Iterator<Item = String> + 'a {
    settings.own.iter().filter_map(move |(name, now)| {
        let before = run_json["settings"]["program"][name].as_str().filter(|before| before != now)?;
        Some(format!("{name} was {before} in {earlier}, and is now {now}"))
    })
}

/// Checks that all processes have the same task, and that none has a setting which only process 0 uses
/// while process 0 lacks it. All workers must call it.
pub(super) fn processes_agree(trainer: &Trainer, purpose: &Purpose, group: &ProcessGroup) -> Result<()> {
    group.check_equal(|| vec![("the task".to_owned(), format!("{purpose:?}"))])?;
    let given = [
        ("--out", trainer.out.is_some()),
        ("--init-weights", trainer.settings().init_weights.is_some()),
        ("an interval of evaluation", trainer.last().intervals != Intervals::default()),
        ("a callback", trainer.callbacks.lock().unwrap().iter().any(|list| !list.is_empty())),
    ];
    let on_process_0 = group.broadcast(|| Ok(given.map(|(_, is_given)| is_given)))?;
    match given.iter().zip(*on_process_0).find(|((_, here), there)| *here && !there) {
        Some(((name, _), _)) => Err(Error::settings(format!(
            "process {} has {name}, but only process 0 uses it; give it there",
            group.topology.process
        ))),
        None => Ok(()),
    }
}

/// Checks every phase's recipe and callbacks against the model, before the first phase starts.
pub(super) fn phases_fit_the_model(
    trainer: &Trainer,
    plans: &[PhasePlans],
    callbacks: &[CallbackList],
    weights: &Weights,
) -> Result<()> {
    for (at, phase) in trainer.phases.iter().enumerate() {
        if weights.pretrained_files().is_some() {
            let PhasePlans { training, held_out, sets, test, .. } = &plans[at];
            same_class_folders(training, held_out.iter().chain(sets.iter().map(|(_, set)| set)).chain(test))?;
        }
        let metrics = weights.meters().iter().map(|meter| (meter.name.clone(), 0.0)).collect();
        let mut outline = Evaluation { metrics, ..Evaluation::default() };
        outline.sets = phase.sets.iter().map(|(name, _)| (name.clone(), outline.clone())).collect();
        outline.ema = phase.recipe.ema.map(|_| Box::new(outline.clone()));
        let setup = Setup {
            evaluates: plans[at].held_out.is_some(),
            saves: trainer.out.is_some(),
            metrics: outline.all_metrics().into_iter().map(|(name, _)| name).collect(),
        };
        phase
            .recipe
            .assign(weights)
            .and(callbacks[at].check(&setup))
            .map_err(|error| trainer.in_phase(at, error))?;
    }
    Ok(())
}

/// An imported model turns the numbers of folders back into names, so all sets of a run must number them alike.
pub(super) fn same_class_folders<'a>(first: &Plan, others: impl Iterator<Item = &'a Plan>) -> Result<()> {
    let folders = |plan: &Plan| plan.manifest.classes().unwrap_or_default();
    let expected = folders(first);
    match others.map(folders).find(|other| *other != expected) {
        Some(other) if other.is_empty() || expected.is_empty() => Err(Error::data(
            "of two sets of images, one has class folders and the other a column of labels; give all in one form",
        )),
        Some(_) => {
            Err(Error::data("two sets of images have different class folders; evaluate each by itself"))
        }
        None => Ok(()),
    }
}

/// Returns a warning about a leak. A split's rows are held out only if no earlier phase has trained on them.
pub(super) fn leaks(plans: &[PhasePlans]) -> Option<String> {
    let split = |at: usize| plans[at].training.settings.validation_split.unwrap_or(0.0);
    let same_data = |left: usize, right: usize| {
        plans[left].training.describe_data() == plans[right].training.describe_data()
    };
    let mut pairs = (0..plans.len()).flat_map(|later| (0..later).map(move |earlier| (earlier, later)));
    let (earlier, later) =
        pairs.find(|&(earlier, later)| split(earlier) < split(later) && same_data(earlier, later))?;
    Some(format!(
        "phase {earlier} trains on rows that phase {later} validates on; give both the same validation split"
    ))
}

/// Checks the flags that only process 0 uses.
pub(super) fn training_flags(trainer: &Trainer) -> Result<()> {
    let settings = trainer.settings();
    let CheckpointSettings { resume, every_steps, every_minutes, keep } = trainer.checkpoints;
    let writing = [
        ("--log-samples", settings.log_samples),
        ("--resume", resume),
        ("--checkpoint-store", trainer.checkpoint_store.is_some()),
        ("--keep-checkpoints", keep.is_some()),
        ("--checkpoint-every", every_steps.is_some()),
        ("--checkpoint-minutes", every_minutes.is_some()),
    ];
    if let Some((flag, _)) = writing.iter().find(|(_, given)| *given && trainer.out.is_none()) {
        return Err(Error::settings(format!("{flag} needs a run directory; give --out too")));
    }
    let amounts = [
        ("--checkpoint-every", every_steps.unwrap_or(1) as f64),
        ("--checkpoint-minutes", every_minutes.unwrap_or(1.0)),
        ("--keep-checkpoints", keep.unwrap_or(1) as f64),
    ];
    if let Some((flag, amount)) = amounts.iter().find(|(_, amount)| amount.is_nan() || *amount <= 0.0) {
        return Err(Error::settings(format!("{flag} is {amount}; choose a number above 0")));
    }
    let exceptions = [
        ("--new-weights", settings.new_weights.len()),
        ("--rename-weights", settings.conversion.renames.len()),
        ("--transpose-weights", settings.conversion.transposed.len()),
        ("--refit", trainer.refit.len()),
    ];
    if let Some((flag, _)) =
        exceptions.iter().find(|(_, count)| *count > 0 && settings.init_weights.is_none())
    {
        return Err(Error::settings(format!("{flag} names exceptions to a file; give --init-weights too")));
    }
    Ok(())
}

/// On another host, a resume would quietly go back, or start afresh. `found` is its checkpoint's steps.
pub(super) fn still_has_its_run(trainer: &Trainer, launch: Launch, found: Option<u64>) -> Result<()> {
    let is_behind = launch.has_moved && found.unwrap_or(0) < launch.saved.unwrap_or(0);
    let is_unsure =
        launch.is_displaced && launch.saved.is_none() && found.is_none() && trainer.checkpoints.resume;
    let advice = "in future give --checkpoint-store, or put --out on a shared disk";
    match &trainer.out {
        Some(out) if is_behind => Err(Error::settings(format!(
            "process 0 has moved to a host whose {out:?} lacks the last checkpoint; copy it there and resume, and {advice}"
        ))),
        Some(out) if is_unsure && trainer.checkpoint_store.is_none() => Err(Error::settings(format!(
            "the hostfile's first host is down, and this one has nothing to resume in {out:?}; to start afresh, take that host out, and {advice}"
        ))),
        _ => Ok(()),
    }
}
