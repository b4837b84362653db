//! The contents of `run.json`.

use serde::Serialize;
use serde_json::{Value, json};

use super::plans::PhasePlans;
use super::worker_loop::WorkerLoop;
use crate::data::{JoinRecord, Manifest};
use crate::device::LIBTORCH_VERSION;
use crate::error::without_secrets;
use crate::nn::Weights;
use crate::run::api::Phase;
use crate::run::directory::FORMAT;

#[derive(Serialize)]
pub(super) struct RunJson<'a> {
    format: u64,
    versions: Value,
    command: Vec<String>,
    settings: Value,
    cluster: Value,
    open_seconds: f64,
    manifest: &'a Manifest,
    /// The tables of the phase in which this start begins.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    joins: &'a [JoinRecord],
    earlier_phases: Vec<PhaseJson<'a>>,
}

#[derive(Serialize)]
struct PhaseJson<'a> {
    settings: Value,
    manifest: &'a Manifest,
}

/// The last phase stands at the top level, since the flags act on that one.
pub(super) fn run_json<'a>(workers: &'a WorkerLoop, open_seconds: f64) -> RunJson<'a> {
    let mut phases: Vec<_> = workers
        .plans
        .iter()
        .zip(&workers.trainer.phases)
        .map(|(plans, phase)| describe_phase(plans, phase, &workers.training.weights))
        .collect();
    let PhaseJson { settings, manifest } = phases.pop().expect("a run has a phase");
    let topology = workers.context.group.topology;
    RunJson {
        format: FORMAT,
        versions: json!({"epochflow": env!("CARGO_PKG_VERSION"), "libtorch": LIBTORCH_VERSION}),
        command: std::env::args_os().map(|word| without_secrets(&word.to_string_lossy())).collect(),
        settings,
        cluster: json!({
            "processes": topology.processes,
            "workers_per_process": topology.workers,
            "threads_per_worker": workers.training.plan.settings.threads(topology.workers_on_host),
        }),
        open_seconds,
        manifest,
        joins: &workers.training.state.joins,
        earlier_phases: phases,
    }
}

fn describe_phase<'a>(
    PhasePlans { training: plan, intervals, .. }: &'a PhasePlans,
    phase: &Phase,
    weights: &Weights,
) -> PhaseJson<'a> {
    let mut settings = plan.resolved();
    settings["lr"] = json!(phase.recipe.base_rate(plan.settings.lr, weights));
    settings["eval_every"] = json!(intervals.steps);
    settings["eval_every_epochs"] = json!(intervals.epochs);
    settings["program"] = json!(plan.settings.own);
    settings["optimizer"] = json!(phase.recipe.describe());
    settings["init_weights"] = json!(plan.settings.init_weights.as_ref().map(|file| file.to_string_lossy()));
    PhaseJson { settings, manifest: &plan.manifest }
}
