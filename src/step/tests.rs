//! Whole steps on plain threads, with no Timely worker.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use arrow::array::{ArrayRef, Float32Array, RecordBatch};

use super::{Engine, LocalMicroBatch, StepContext, StepInfo, StepInput, Updater, Votes};
use crate::audit::Ledger;
use crate::cluster::WorkerContext;
use crate::data::SortKey;
use crate::nn::{Factory, Init, Loss, MicroBatch, Vars};
use crate::optim::Sgd;
use crate::plan::{DataflowSpec, Plan, Purpose};
use crate::state::TrainState;
use crate::{Samples, Source};

const ROWS: usize = 10;
const MICRO_BATCHES: usize = 5;
const STEPS: u64 = 3;
const RATE: f64 = 0.01;

fn values() -> Vec<f32> {
    (0..ROWS).map(|row| (row as f32 * 1.7).sin() * 3.0).collect()
}

/// The loss is the mean of (weight × (value − the batch's mean) − value)², so it needs a global sum.
fn model(vars: &Vars) -> crate::Result<impl crate::nn::Model + use<>> {
    let weight = vars.parameter("weight", &[1], Init::Constant(0.0));
    Ok(move |batch: &MicroBatch| {
        let values = batch.floats("value", 1)?;
        let scaled = &values * &weight;
        let mean = batch.global_sum(&scaled.sum(None))? / ROWS as f64;
        Loss::mse(&(scaled - mean), &values)
    })
}

/// Returns the weight after each step, and whether that step's votes asked for a pause.
fn train(worker: WorkerContext) -> Vec<(f64, bool)> {
    let column: ArrayRef = Arc::new(Float32Array::from(values()));
    let records = RecordBatch::try_from_iter([("value", column)]).unwrap();
    let plan = Plan::new(Source::batches([records.clone()])).unwrap().threads_per_worker(1);
    let spec = DataflowSpec::new(plan.clone(), Purpose::Train, Arc::default());
    let context = StepContext::new(&worker, &spec, Factory::new(model, plan.key(), Arc::default())).unwrap();
    let weights = context.weights.clone();
    let updater = Updater::new(&context, &spec, Sgd::new(RATE).into()).unwrap();
    let ledger = Ledger::new(plan.manifest.clone(), false);
    let engine = Engine::new(context, &spec, ledger, Some(Arc::new(Mutex::new(updater))), [].into()).unwrap();

    let samples = Samples::new(records, 0, SortKey::new(0), 0, plan.key());
    let workers = worker.group.world_size();
    let ranks: Vec<_> = (0..MICRO_BATCHES).map(|index| index * workers / MICRO_BATCHES).collect();
    let own = (0..MICRO_BATCHES).filter(|&index| ranks[index] == worker.group.rank);
    let own: Vec<_> = own
        .map(|index| LocalMicroBatch {
            index,
            offset: 2 * index as u64,
            samples: samples.slice(2 * index, 2),
        })
        .collect();
    let step = |steps| {
        let after = TrainState { steps, position: ROWS as u64, ..TrainState::default() };
        let info = StepInfo { rows: ROWS as u64, rate_factor: 1.0, after, ..StepInfo::default() };
        let pause = steps == 2 && worker.group.rank == workers - 1;
        let vote = Arc::new(move || Votes { pause, interrupted: false });
        let (done, output) = crossbeam_channel::bounded(1);
        let input = StepInput { info, micro_batches: own.clone(), ranks: ranks.clone(), next: None, vote };
        engine.start(input, move |output| drop(done.send(output)));
        let output = output.recv_timeout(Duration::from_secs(60)).expect("the step ends");
        (weights.tensors_between_steps().unwrap()["weight"].double_value(&[0]), output.outcome.votes.pause)
    };
    (1..=STEPS).map(step).collect()
}

fn train_on(workers: usize) -> Vec<Vec<(f64, bool)>> {
    let threads: Vec<_> = WorkerContext::in_one_process(workers)
        .into_iter()
        .map(|worker| thread::spawn(|| train(worker)))
        .collect();
    threads.into_iter().map(|thread| thread.join().unwrap()).collect()
}

#[test]
fn steps_follow_a_plain_loop_and_give_the_same_bits_and_votes_on_any_workers() {
    let alone = train_on(1).remove(0);
    let values: Vec<_> = values().into_iter().map(f64::from).collect();
    let mean = values.iter().sum::<f64>() / ROWS as f64;
    let mut weight = 0.0;
    for (step, &(found, pauses)) in alone.iter().enumerate() {
        let gradient: f64 =
            values.iter().map(|value| 2.0 * (weight * (value - mean) - value) * (value - mean)).sum();
        weight -= RATE * gradient / ROWS as f64;
        assert!((found - weight).abs() < 1e-6 && weight > 0.05, "{found} against {weight}");
        assert_eq!(pauses, step == 1);
    }
    for workers in [2, 3, 7] {
        assert_eq!(train_on(workers), vec![alone.clone(); workers]);
    }
}
