//! Groups, freezing, clipping, weights in losses, and steps that are not finite.

use std::sync::Arc;

use epochflow::arrow::array::{ArrayRef, Float32Array};
use epochflow::optim::schedule::{Constant, Piecewise};
use epochflow::prelude::*;
use epochflow::tch::Reduction;
use epochflow::{ErrorKind, Trainer};

use crate::gradients::scalar;
use crate::processes::Scratch;
use crate::support::*;

/// Parameters that start at 1, with gradients of 3, 4 and 12. The last is never used.
fn four_numbers(recipe: Recipe) -> Trainer {
    let model = |vars: &Vars| {
        let [a, b, c, _] =
            ["a", "b", "c", "d"].map(|name| (vars / name).parameter("weight", &[1], Init::Constant(1.0)));
        Ok(move |_: &MicroBatch| Loss::global(&(&a * 3.0 + &b * 4.0 + &c * 12.0)))
    };
    counting(4).train(model, recipe)
}

#[track_caller]
fn assert_weights(recipe: Recipe, expected: [f64; 4]) {
    for workers in [1, 3] {
        let report = run(four_numbers(recipe.clone()), workers).unwrap();
        let found = ["a", "b", "c", "d"].map(|name| scalar(&report, &format!("{name}.weight")));
        assert!(
            found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-6),
            "{found:?}"
        );
    }
}

#[test]
fn groups_have_their_own_optimizer_and_schedule_and_the_last_one_wins() {
    let recipe = Recipe::new(Sgd::new(0.1)).freeze("[bc].*").group(
        "c.*",
        Adam::new(9.0),
        Piecewise::new(&[], &[0.25]).unwrap(),
    );
    assert_weights(recipe, [0.7, 1.0, 0.75, 1.0]);
    let error =
        run(four_numbers(Recipe::new(Sgd::new(0.1)).group("e.*", Sgd::new(0.1), Constant)), 2).unwrap_err();
    assert_says(error, &["no parameter matches \"e.*\"", "a.weight"]);
}

#[test]
fn weight_decay_leaves_an_unused_parameter_alone() {
    assert_weights(Sgd::new(0.1).weight_decay(1.0).into(), [0.6, 0.5, -0.3, 1.0]);
    assert_weights(Adam::adamw(0.1, 1.0).into(), [0.8, 0.8, 0.8, 1.0]);
}

#[test]
fn clipping_goes_by_the_norm_over_all_shards_and_without_frozen_parameters() {
    assert_weights(Recipe::new(Sgd::new(1.0)).clip_norm(1.3), [0.7, 0.6, -0.2, 1.0]);
    assert_weights(Recipe::new(Sgd::new(1.0)).clip_norm(1.0).freeze("c.weight"), [0.4, 0.2, 1.0, 1.0]);
    assert_weights(Recipe::new(Sgd::new(0.1)).clip_norm(14.0), [0.7, 0.6, -0.2, 1.0]);
}

#[test]
fn class_weights_give_libtorchs_loss_on_the_whole_batch() {
    let logits = |values: &Tensor| (values * Tensor::from_slice(&[1.0_f32, 2.0, 3.0])).sin();
    let weights = || Tensor::from_slice(&[1.0_f32, 5.0, 0.25]);
    let model = move |vars: &Vars| {
        let zero = vars.parameter("zero", &[], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| {
            Loss::weighted_cross_entropy(
                &(logits(&batch.floats("value", 1)?) + &zero),
                &batch.tensor("value")?.remainder(3),
                &weights(),
            )
        })
    };
    let values = Tensor::from_slice(&all(0..11));
    let expected = logits(&values.view([11, 1])).cross_entropy_loss(
        &values.remainder(3),
        Some(weights()),
        Reduction::Mean,
        -1,
        0.0,
    );
    assert!(
        (run(counting(11).train(model, Sgd::new(0.0)), 3).unwrap().epochs[0].loss
            - expected.double_value(&[]))
        .abs()
            < 1e-6
    );
}

/// Row 14 is infinite, and is worker 1's in step 1. With `squashed` only the gradient shows it.
fn poisoned(recipe: Recipe, squashed: bool, rows: impl Iterator<Item = u8>) -> Trainer {
    let rows = rows.map(|row| if row == 14 { f32::INFINITY } else { f32::from(row) / 10.0 });
    let model = move |vars: &Vars| {
        let layer = Dense::new(vars / "layer", 1, 2)?;
        let norm = BatchNorm::new(vars / "norm", 2)?;
        Ok(move |batch: &MicroBatch| {
            let hidden = layer.forward(&batch.floats("x", 1)?)?;
            Loss::per_row(&norm.forward(&if squashed { hidden.tanh() } else { hidden }, batch)?.exp())
        })
    };
    let records = table([("x", Arc::new(Float32Array::from_iter_values(rows)) as ArrayRef)]);
    Pipeline::read(Source::batches([records])).shuffle_buffer(0).batch(8).train(model, recipe)
}

#[test]
fn an_infinite_feature_stops_all_workers_and_is_named() {
    for (squashed, clips) in [(false, false), (true, false), (true, true)] {
        let recipe = if clips { Recipe::new(Adam::new(0.1)).clip_norm(1.0) } else { Adam::new(0.1).into() };
        for outcome in run_over_tcp(2, 1, |_| poisoned(recipe.clone(), squashed, 0..24)) {
            let error = outcome.unwrap_err();
            assert_eq!((error.kind(), error.exit_status()), (ErrorKind::NonFinite, 2));
            assert_says(error, &["step 1 ", "row 14 has inf in column \"x\""]);
        }
    }
}

#[test]
fn a_skipped_step_leaves_no_trace_but_in_the_logs_and_the_audit() {
    for squashed in [false, true] {
        let scratch = Scratch::new();
        let recipe = Recipe::new(Adam::new(0.1)).skip_non_finite();
        let report = run(poisoned(recipe.clone(), squashed, 0..24).out(scratch.path("run")), 2).unwrap();
        let without = run(poisoned(recipe, squashed, (0..8).chain(16..24)), 2).unwrap();
        assert!(bytes(&report.weights) == bytes(&without.weights));
        let epoch = &report.epochs[0];
        assert_eq!(
            (epoch.rows, epoch.steps, epoch.audit.dropped, epoch.loss),
            (16, 3, 8, without.epochs[0].loss)
        );
        let skipped: Vec<_> =
            scratch.lines("run/steps.jsonl").iter().map(|line| line["skipped"] == true).collect();
        assert_eq!(skipped, [false, true, false]);
    }
}

pub fn partly_decaying(optimizer: impl epochflow::optim::Optimizer) -> epochflow::Trainer {
    let model = |vars: &Vars| {
        let all = ["weight", "bias", "gain"].map(|name| vars.parameter(name, &[2], Init::Constant(1.0)));
        Ok(move |_: &MicroBatch| Loss::global(&(Tensor::cat(&all, 0) * 0.0 + 1.0).sum(None)))
    };
    counting(1).train(model, Recipe::new(optimizer).no_decay("bias"))
}

#[test]
fn no_decay_needs_no_group_and_follows_the_rate() {
    let trained = |trainer: epochflow::Trainer, rate| {
        let mut flags = Flags::from(Cluster::workers(2));
        flags.lr = rate;
        let tensors = in_time(move || trainer.quiet().run(flags)).unwrap().weights.tensors().unwrap();
        ["weight", "bias", "gain"].map(|name| tensors[name].double_value(&[0]))
    };
    assert_eq!(trained(partly_decaying(Adam::adamw(0.5, 0.5)), None), [0.75, 1.0, 0.75]);
    assert_eq!(trained(partly_decaying(Sgd::new(0.5).weight_decay(0.5)), Some(0.25)), [0.875, 1.0, 0.875]);
    assert_eq!(trained(partly_decaying(Adam::adamw(0.5, 0.5)), Some(0.0)), [1.0; 3]);
    assert_says(run(partly_decaying(KeepGradient), 1).unwrap_err(), &["\"bias\"", "without_weight_decay"]);
}
