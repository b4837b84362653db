//! Settings that make no sense together, or on this process.

use super::Trainer;
use super::phase::{Intervals, Plans};
use super::trainer::Checkpoints;
use crate::cluster::launched::Launch;
use crate::cluster::{Process, Topology};
use crate::{Error, Result};

pub(super) fn topology_warnings(topology: Topology) -> Vec<String> {
    let unused = "-n is 1, so the hostfile is not used and this process works alone";
    Vec::from_iter(topology.unused_hostfile.then(|| unused.to_owned()))
}

/// Only process 0 uses these, so having them elsewhere alone is a mistake. All workers must call it.
pub(super) fn leader_has_the_paths(trainer: &Trainer, process: &Process) -> Result<()> {
    let given = [
        ("--out", trainer.out.is_some()),
        ("--init-weights", trainer.settings().init_weights.is_some()),
        ("an interval of evaluation", trainer.last().intervals != Intervals::default()),
        ("a callback", trainer.callbacks.lock().unwrap().iter().any(|roster| !roster.is_empty())),
    ];
    let (names, given) = (given.map(|(name, _)| name), given.map(|(_, given)| given));
    let leaders = process.broadcast("paths", || given)?;
    match (0..given.len()).find(|&at| given[at] && !leaders[at]) {
        Some(at) => Err(Error::settings(format!(
            "process {} has {}, but only process 0 uses it; give it there",
            process.topology.process, names[at]
        ))),
        None => Ok(()),
    }
}

/// A split's rows are held out only if no earlier phase has trained on them.
pub(super) fn leaks(plans: &[Plans]) -> Option<String> {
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

/// On process 0.
pub(super) fn training_flags(trainer: &Trainer) -> Result<()> {
    let (settings, Checkpoints { resume, every_steps, every_minutes, keep }) =
        (trainer.settings(), trainer.checkpoints);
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
    let exceptions = [("--new-weights", &settings.new_weights), ("--refit", &trainer.refit)];
    if let Some((flag, _)) =
        exceptions.iter().find(|(_, names)| !names.is_empty() && settings.init_weights.is_none())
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
