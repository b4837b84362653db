//! `--wire bf16`.

use epochflow::optim::Lamb;
use epochflow::optim::schedule::Constant;
use epochflow::prelude::*;
use epochflow::tch::{Device, Kind};
use epochflow::{Trainer, WireFormat};

use crate::gradients::network;
use crate::processes::{Scratch, wait_until};
use crate::support::*;
use crate::{embeddings, gradient_stages};

const WIDTH: i64 = 101;

/// The gradient of a row's loss.
fn slope(value: i64) -> Tensor {
    (Tensor::arange(WIDTH, (Kind::Float, Device::Cpu)) * 0.37 + value as f64).sin()
}

fn linear(rate: f64) -> Trainer {
    linear_with(Sgd::new(rate).into())
}

fn linear_with(recipe: Recipe) -> Trainer {
    let model = |vars: &Vars| {
        let weight = vars.parameter("weight", &[WIDTH], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| Loss::per_row(&(&weight * slope(values(batch)[0])).sum(None).view([1])))
    };
    counting(40).shuffle_buffer(0).batch(4).train(model, recipe).micro_batches(4)
}

#[test]
fn a_plain_loop_with_libtorchs_rounding_gives_the_same_bits_and_no_update_is_lost() {
    let round = |tensor: Tensor| tensor.to_kind(Kind::BFloat16).to_kind(Kind::Float);
    let truncate =
        |tensor: Tensor| tensor.view_dtype(Kind::Int).bitwise_and(-1_i64 << 16).view_dtype(Kind::Float);
    let [mut weight, mut residual, mut exact] = [(); 3].map(|()| slope(0).zeros_like());
    let mut last_change = 0.0;
    for step in 0..10 {
        let [a, b, c, d] = [0, 1, 2, 3].map(|row| round(slope(4 * step + row) / 4.0));
        let update = round(round(a + b) + round(c + d)) * 0.5;
        let master = &weight + residual - &update;
        weight += truncate(&master - &weight);
        residual = master - &weight;
        exact -= &update;
        last_change = update.abs().max().double_value(&[]);
    }
    assert_close(&weight, &exact, last_change / 100.0, "the sum of all updates");

    let trainer = |_| linear(0.5).wire_format(WireFormat::Bf16);
    for report in run_over_tcp(2, 1, trainer).into_iter().chain([run(trainer(0), 1), run(trainer(0), 3)]) {
        assert!(report.unwrap().weights.tensors().unwrap()["weight"].equal(&weight));
    }
    assert!(!run(linear(0.5), 1).unwrap().weights.tensors().unwrap()["weight"].equal(&weight));
}

#[test]
fn a_weight_never_passes_a_bound_that_a_stage_keeps() {
    let recipe = Recipe::new(Sgd::new(0.5)).after_update("clamp", "weight", |weights, _| {
        weights.values = weights.values.clamp_min(0.0);
        Ok(())
    });
    for steps in 1..6 {
        let report =
            run(linear_with(recipe.clone()).wire_format(WireFormat::Bf16).max_steps(steps), 2).unwrap();
        let weight = &report.weights.tensors().unwrap()["weight"];
        assert!(weight.min().double_value(&[]) >= 0.0 && weight.max().double_value(&[]) > 0.1);
    }
}

#[test]
fn every_kind_of_parameter_keeps_same_and_resumable() {
    let recipe = || Recipe::new(Adam::new(0.01)).clip_norm(0.5).ema(0.9);
    let dense = |recipe: Recipe| counting(44).batch(20).train(|vars| network(vars, true), recipe).epochs(2);
    let trainers: [&dyn Fn() -> Trainer; 4] = [
        &|| dense(recipe()),
        &|| dense(recipe().group("*.weight", Lamb::new(0.01), Constant).freeze("*.bias")),
        &|| embeddings::trainer(recipe()),
        &|| gradient_stages::train(gradient_stages::all_stages().log_norms(2)),
    ];
    for trainer in trainers {
        let rounded = || trainer().micro_batches(7).wire_format(WireFormat::Bf16);
        let whole = assert_same_and_resumable(rounded);
        assert!(
            run_over_tcp(5, 1, |_| rounded())
                .into_iter()
                .all(|one| bytes(&one.unwrap().weights) == bytes(&whole.weights))
        );
        let exact = run(trainer().micro_batches(7), 1).unwrap();
        assert!((whole.epochs[0].loss / exact.epochs[0].loss - 1.0).abs() < 0.01);
    }
}

#[test]
fn the_format_is_compared_and_a_resume_keeps_it_unless_told() {
    let formats = [WireFormat::F32, WireFormat::Bf16];
    for report in run_over_tcp(2, 1, |process| linear(0.5).wire_format(formats[process])) {
        assert_says(report.unwrap_err(), &["--wire is \"f32\" on process 0 but \"bf16\" on process 1"]);
    }

    let scratch = Scratch::new();
    let resumed = |steps| linear(0.5).out(scratch.path("run")).resume().max_steps(steps);
    run(resumed(2).wire_format(WireFormat::Bf16), 1).unwrap();
    let kept = run(resumed(4), 2).unwrap();
    assert_eq!(scratch.json("run/run.json")["settings"]["wire"], "bf16");
    let whole = run(linear(0.5).wire_format(WireFormat::Bf16).max_steps(4), 1).unwrap();
    assert!(kept.warnings.is_empty() && bytes(&kept.weights) == bytes(&whole.weights));
    assert_warns(
        &run(resumed(6).wire_format(WireFormat::F32), 1).unwrap(),
        &["--wire was bf16, and goes on as f32"],
    );
    assert_warns(
        &run(resumed(8).wire_format(WireFormat::Bf16), 1).unwrap(),
        &["--wire was f32, and goes on as bf16"],
    );
}

#[test]
fn the_autoencoder_has_the_same_bytes_on_any_cluster_and_across_kills() {
    let scratch = Scratch::new();
    let flags = "--wire bf16 --epochs 1 --batch-size 250 --micro-batches 4 --resume";
    for (processes, workers) in [(1, 1), (1, 3), (2, 1)] {
        scratch.train(processes, &format!("{flags} -w {workers} --out {processes}-{workers}"));
    }
    for (processes, goal) in [(2, 5), (1, 10), (3, 15)] {
        let _running =
            scratch.start_cluster(processes, &format!("{flags} --checkpoint-every 2 --out killed"));
        let logged = || std::fs::read_to_string(scratch.path("killed/steps.jsonl")).unwrap_or_default();
        wait_until(|| logged().lines().count() >= goal);
    }
    scratch.train(2, &format!("{flags} -w 2 --out killed"));
    let [first, others @ ..] = ["1-1", "1-3", "2-1", "killed"]
        .map(|run| std::fs::read(scratch.path(run).join("model.safetensors")).unwrap());
    assert!(others.iter().all(|other| *other == first));
}
