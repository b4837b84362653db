//! libtorch's own random operators and BatchNorm, as `tch::nn` and TorchScript call them.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use epochflow::Trainer;
use epochflow::nn::BatchNormMode;
use epochflow::optim::schedule::Constant;
use epochflow::prelude::*;
use epochflow::reports::Report;
use epochflow::tch::nn::{self, ModuleT, OptimizerConfig, RNN};
use epochflow::tch::{Device, Kind};

use crate::gradients::{features, network};
use crate::resume::check_every_step;
use crate::support::*;

/// The global sums between the draws make a worker's micro-batches take turns, on several threads.
pub fn noisy() -> Trainer {
    let model = |vars: &Vars| {
        let input = nn::linear(vars / "input", 12, 8, Default::default());
        let config = nn::RNNConfig { num_layers: 2, dropout: 0.3, batch_first: true, ..Default::default() };
        let lstm = nn::lstm(vars / "lstm", 4, 4, config);
        Ok(move |batch: &MicroBatch| {
            let (x, target) = features(batch)?;
            let options = (Kind::Float, batch.device());
            let x = x.apply(&input).dropout(0.2, true).alpha_dropout(0.1, true).view([-1, 2, 4]);
            let x = &x - batch.global_sum(&x.sum(None))? / 1000.0;
            let x = Tensor::scaled_dot_product_attention(&x, &x, &x, None::<Tensor>, 0.3, false, None, false);
            let x = x.feature_dropout(0.1, true) + x.randn_like() * 0.1 + Tensor::rand([4], options);
            let x = x.index_select(2, &Tensor::randperm(4, (Kind::Int64, batch.device())));
            let chosen = Tensor::ones([4], options).multinomial(1, false) + Tensor::randint(3, [1], options);
            let x = lstm.seq(&(x * (chosen + 1.0))).0;
            Loss::mse(&x.mean_dim(&[1, 2][..], false, None).unsqueeze(1), &target)
        })
    };
    counting(45).batch(12).train(model, Adam::new(0.01)).epochs(2)
}

#[test]
fn random_operators_give_the_same_bytes_on_any_workers_and_after_any_resume() {
    let whole = run(noisy().micro_batches(4), 1).unwrap();
    assert_eq!(whole.warnings, [""; 0]);
    let others = [2, 2, 3].map(|workers| run(noisy().micro_batches(4), workers));
    for report in others.into_iter().chain(run_over_tcp(2, 2, |_| noisy().micro_batches(4))) {
        assert!(bytes(&report.unwrap().weights) == bytes(&whole.weights));
    }
    check_every_step(|| noisy().epochs(4));

    let unfixed = run(noisy(), 2).unwrap();
    assert_warns(&unfixed, &["depends on the number of workers", "--micro-batches"]);
    assert!(bytes(&unfixed.weights) == bytes(&run(noisy(), 2).unwrap().weights));
}

#[test]
fn each_seed_step_and_micro_batch_has_its_own_fair_draws() {
    let masks = Arc::new(Mutex::new(Vec::new()));
    for seed in [0, 1] {
        let masks = masks.clone();
        let model = move |vars: &Vars| {
            let masks = masks.clone();
            let ones = vars.parameter("ones", &[1000], Init::Constant(1.0));
            Ok(move |_: &MicroBatch| {
                let draws = [(); 2].map(|()| Vec::<bool>::try_from(ones.dropout(0.25, true).eq(0)).unwrap());
                masks.lock().unwrap().extend(draws);
                Loss::global(&ones.sum(None))
            })
        };
        run(counting(40).batch(4).train(model, Sgd::new(0.0)).micro_batches(4).seed(seed), 2).unwrap();
    }
    let masks = masks.lock().unwrap();
    assert_eq!(BTreeSet::from_iter(&*masks).len(), 2 * 10 * 4 * 2);
    let dropped = masks.iter().flatten().filter(|&&is_dropped| is_dropped).count() as f64;
    assert!((dropped / 160_000.0 - 0.25).abs() < 0.005, "{dropped}");
}

/// It has BatchNorm with and without weights and statistics, and InstanceNorm, which libtorch builds on BatchNorm.
fn normalised(path: &nn::Path) -> impl ModuleT + use<> {
    // tch's random weights may be near 0, where the InstanceNorm after them would magnify rounding.
    let ones = nn::BatchNormConfig { ws_init: nn::Init::Const(1.0), ..Default::default() };
    nn::seq_t()
        .add(nn::linear(path / "input", 12, 24, Default::default()))
        .add_fn(|x| x.view([-1, 3, 2, 4]))
        .add(nn::batch_norm2d(path / "first", 3, ones))
        .add_fn(|x| {
            x.tanh().instance_norm(None::<&Tensor>, None, None, None, true, 0.1, 1e-5, false).flatten(1, -1)
        })
        .add(nn::batch_norm1d(
            path / "second",
            24,
            nn::BatchNormConfig { affine: false, ..Default::default() },
        ))
        .add_fn(|x| x.tanh().batch_norm(None::<&Tensor>, None, None, None, true, 0.1, 1e-5, false))
        .add(nn::linear(path / "output", 24, 1, Default::default()))
}

pub fn with_batch_norm(recipe: impl Into<Recipe>) -> Trainer {
    let model = |vars: &Vars| {
        let network = normalised(vars.path());
        Ok(move |batch: &MicroBatch| {
            let (input, target) = features(batch)?;
            Loss::mse(&network.forward_t(&input, batch.is_training()), &target)
        })
    };
    counting(30).shuffle_buffer(0).batch(10).train(model, recipe)
}

pub fn in_mode(mode: BatchNormMode) -> Recipe {
    Recipe::new(Sgd::new(0.05)).batch_norm("*", mode)
}

#[test]
fn global_batch_norm_is_that_of_a_plain_loop_over_whole_batches() {
    let start = run(with_batch_norm(Sgd::new(0.0)).max_steps(0), 1).unwrap().weights.tensors().unwrap();
    let store = nn::VarStore::new(Device::Cpu);
    let network = normalised(&store.root());
    epochflow::tch::no_grad(|| {
        store.variables().into_iter().for_each(|(name, mut one)| one.copy_(&start[&name]))
    });
    let mut optimizer = nn::Sgd::default().build(&store, 0.05).unwrap();
    for values in Tensor::arange(30, (Kind::Float, Device::Cpu)).view([30, 1]).split(10, 0) {
        let input = (&values * Tensor::arange_start(1, 13, (Kind::Float, Device::Cpu))).sin();
        optimizer.backward_step(&(network.forward_t(&input, true) - values.cos()).square().mean(None));
    }

    let global = || with_batch_norm(in_mode(BatchNormMode::Global));
    let reports = [run(global(), 1), run(global(), 3), run(global().micro_batches(10), 2)];
    for report in reports.into_iter().chain(run_over_tcp(2, 2, |_| global())).map(Result::unwrap) {
        assert_eq!(report.warnings, [""; 0]);
        let found = report.weights.tensors().unwrap();
        store.variables().iter().for_each(|(name, tensor)| assert_close(&found[name], tensor, 1e-5, name));
    }
}

#[test]
fn local_batch_norm_says_what_it_depends_on() {
    assert_warns(
        &run(with_batch_norm(Sgd::new(0.05)), 2).unwrap(),
        &["each micro-batch by itself", "--batch-norm global"],
    );
    let local = || with_batch_norm(in_mode(BatchNormMode::Local));
    assert_warns(&run(local(), 2).unwrap(), &["depends on the number of workers", "BatchNorm"]);
    assert_eq!(run(local().micro_batches(2), 2).unwrap().warnings, [""; 0]);
    assert_eq!(run(with_batch_norm(Sgd::new(0.05)), 1).unwrap().warnings, [""; 0]);
    // With one row in each micro-batch, libtorch's own running variance would be NaN.
    let single = run(local().micro_batches(10), 2).unwrap().weights.tensors().unwrap();
    assert_eq!(single["second.running_var"], single["second.running_var"].ones_like());
}

#[test]
fn frozen_batch_norm_keeps_its_statistics_and_the_logs_show_the_rate_in_use() {
    let stayed = |report: &Report, name: &str| {
        report.weights.tensors().unwrap()[name].abs().sum(None).double_value(&[]) == 0.0
    };
    let first = in_mode(BatchNormMode::Global).batch_norm("first", BatchNormMode::Frozen);
    let report = run(with_batch_norm(first), 2).unwrap();
    assert!(stayed(&report, "first.running_mean") && !stayed(&report, "second.running_mean"));

    let directory = tempfile::tempdir().unwrap();
    let head = Recipe::new(Sgd::new(0.5)).freeze("*").group("2.*", Sgd::new(0.01), Constant);
    let trainer =
        counting(20).batch(10).train(|vars| network(vars, true), head).out(directory.path()).quiet();
    let flags: Arguments =
        clap::Parser::parse_from(["program", "-w", "2", "--batch-norm", "frozen", "--lr", "0.3"]);
    let report = in_time(move || trainer.run(flags.flags)).unwrap();
    assert!(stayed(&report, "norm.running_mean") && stayed(&report, "norm.num_batches_tracked"));
    assert_warns(&report, &["--lr changes nothing"]);
    assert_says(std::fs::read_to_string(directory.path().join("steps.jsonl")).unwrap(), &["\"lr\":0.01"]);

    let unknown = Recipe::new(Sgd::new(0.1)).batch_norm("input", BatchNormMode::Frozen);
    assert_says(run(with_batch_norm(unknown), 1).unwrap_err(), &["no BatchNorm layer matches \"input\""]);
}

#[derive(clap::Parser)]
struct Arguments {
    #[command(flatten)]
    flags: Flags,
}
