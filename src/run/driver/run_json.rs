//! The contents of `run.json`.

use serde_json::{Value, json};

use super::plans::PhasePlans;
use super::worker_loop::WorkerLoop;
use crate::device::LIBTORCH_VERSION;
use crate::error::without_secrets;
use crate::run::api::Phase;
use crate::run::directory::FORMAT;

/// The last phase stands at the top level, since the flags act on that one.
pub(super) fn run_json(workers: &WorkerLoop, open_seconds: f64) -> Value {
    let mut phases: Vec<_> = workers.plans.iter().zip(&workers.trainer.phases).map(describe_phase).collect();
    let last = phases.pop().expect("a run has a phase");
    let topology = workers.context.group.topology;
    json!({
        "format": FORMAT,
        "versions": {"epochflow": env!("CARGO_PKG_VERSION"), "libtorch": LIBTORCH_VERSION},
        "command": std::env::args_os().map(|word| without_secrets(&word.to_string_lossy())).collect::<Vec<_>>(),
        "settings": last["settings"],
        "cluster": {
            "processes": topology.processes,
            "workers_per_process": topology.workers,
            "threads_per_worker": workers.training.plan.settings.threads(topology.workers_on_host),
        },
        "open_seconds": open_seconds,
        "manifest": last["manifest"],
        "earlier_phases": phases,
    })
}

fn describe_phase((PhasePlans { training: plan, intervals, .. }, phase): (&PhasePlans, &Phase)) -> Value {
    let mut settings = plan.resolved();
    settings["lr"] = json!(plan.settings.lr.unwrap_or(phase.recipe.main().learning_rate()));
    settings["eval_every"] = json!(intervals.steps);
    settings["eval_every_epochs"] = json!(intervals.epochs);
    settings["program"] = json!(plan.settings.own);
    settings["optimizer"] = json!(phase.recipe.describe());
    settings["init_weights"] = json!(plan.settings.init_weights.as_ref().map(|file| file.to_string_lossy()));
    json!({"settings": settings, "manifest": plan.manifest.to_json()})
}
