//! The fused LSTM and the masked RMSE against PyTorch, and windows over series.

use std::collections::BTreeMap;

use epochflow::data::{Panel, Sequences};
use epochflow::metrics::{Metric, Nse};
use epochflow::nn::Lstm;
use epochflow::prelude::*;
use epochflow::tch::{Device, Kind};

use crate::processes::{Scratch, python};
use crate::support::*;

/// One window has most of the targets, one has few and one none.
#[test]
fn outputs_losses_and_gradients_are_pytorchs() {
    let scratch = Scratch::new();
    let path = scratch.path("theirs");
    python("pytorch_recurrent.py", &[&path]);
    let read = |path: &std::path::Path| {
        Tensor::read_safetensors(path).unwrap().into_iter().collect::<BTreeMap<_, _>>()
    };
    let theirs = read(&path);
    for (kind, workers) in [("graph", 1), ("graph", 2), ("graph", 3), ("plain", 2)] {
        let file = path.clone();
        let model = move |vars: &Vars| {
            let theirs = read(&file);
            let x = vars.parameter("x", &theirs["x"].size(), Init::Constant(0.0));
            let cell = if kind == "graph" {
                Lstm::over_graph(vars / kind, 4, 7, &theirs["adjacency"])
            } else {
                Lstm::new(vars / kind, 4, 7)
            }?;
            Ok(move |batch: &MicroBatch| {
                let rows = batch.tensor("value")?;
                let output = cell.forward(&x.index_select(0, &rows), batch)?;
                assert_close(
                    &output,
                    &theirs[&format!("{kind} output")].index_select(0, &rows),
                    3e-6,
                    "the output",
                );
                Loss::rmse(&output, &theirs["target"].index_select(0, &rows), batch)
            })
        };
        let report =
            run(counting(3).batch(3).train(model, Sgd::new(1000.0)).init_weights(&path), workers).unwrap();
        assert!((report.epochs[0].loss - theirs[&format!("{kind} loss")].double_value(&[])).abs() < 1e-6);
        for (name, after) in report.weights.tensors().unwrap() {
            let expected = &theirs[&format!("{kind} gradient {name}")];
            assert_close(
                &((&theirs[&name] - after) / 1000.0),
                expected,
                2e-5 * expected.abs().max().double_value(&[]),
                &name,
            );
        }
    }
}

/// With the masks fixed by the samples, the loss is a smooth function of the input.
#[test]
fn with_recurrent_dropout_the_gradient_is_the_slope() {
    let found = [(0.0, 0.4), (0.01, 0.4), (-0.01, 0.4), (0.0, 0.0)].map(|(shift, probability)| {
        let model = move |vars: &Vars| {
            let ring = Tensor::eye(3, (Kind::Float, Device::Cpu)).roll(1, 0);
            let cell = Lstm::over_graph(vars / "cell", 1, 6, &ring)?
                .recurrent_dropout(Dropout::new(vars / "dropout", probability)?);
            let x = vars.parameter("x", &[], Init::Constant(0.5 + shift));
            Ok(move |batch: &MicroBatch| {
                Loss::per_row(&cell.forward(&x.expand([2, 3, 9, 1], false), batch)?.square())
            })
        };
        let report = run(counting(2).batch(2).train(model, Sgd::new(1.0)), 1).unwrap();
        (report.epochs[0].loss, 0.5 - report.weights.tensors().unwrap()["x"].double_value(&[]))
    });
    let [(loss, gradient), (above, _), (below, _), (undropped, _)] = found;
    assert!(((above - below) / 0.02 / gradient - 1.0).abs() < 2e-3 && loss != undropped);
}

#[test]
fn rmse_has_river_dls_values_and_with_no_error_or_no_target_changes_nothing() {
    let nan = f32::NAN;
    for (target, expected) in [
        ([1.0, 5.0, 3.0, 4.0, 2.0], 3.3166),
        ([1.0, nan, 3.0, 4.0, 2.0], 2.7386),
        ([0.0; 5], 0.0),
        ([nan; 5], f64::NAN),
    ] {
        let model = move |vars: &Vars| {
            let guess = vars.parameter("guess", &[1], Init::Constant(0.0));
            Ok(move |batch: &MicroBatch| {
                let target = Tensor::from_slice(&target).index_select(0, &batch.tensor("value")?);
                // A run needs some term, so this one stands beside the head that is left out.
                let other = Loss::global(&guess)?.weighted(0.0);
                Ok(Loss::rmse(&guess.expand_as(&target), &target, batch)? + other)
            })
        };
        let report = run(counting(5).batch(5).train(model, Sgd::new(1.0)), 2).unwrap();
        let loss = report.epochs[0].loss;
        let guess = report.weights.tensors().unwrap()["guess"].double_value(&[0]);
        assert!(
            (loss - expected).abs() < 1e-4
                || (expected.is_nan() && report.epochs[0].heads.iter().all(|(name, _)| name != "rmse")),
            "{target:?}"
        );
        assert!(if expected > 0.0 { guess > 0.0 } else { guess == 0.0 }, "{target:?}");
    }
}

#[test]
fn nse_merges_to_its_definition_far_from_zero() {
    let state = |targets: &[f64]| {
        Nse.measure(&Tensor::from_slice(&vec![1e9; targets.len()]), &(Tensor::from_slice(targets) + 1e9))
            .unwrap()
    };
    let mut total = Vec::new();
    [&[f64::NAN][..], &[1.0, 5.0], &[3.0, f64::NAN, 4.0, 2.0]]
        .iter()
        .for_each(|part| Nse.merge(&mut total, &state(part)));
    assert!((Nse.value(&total) - (1.0 - 55.0 / 10.0)).abs() < 1e-6);
}

#[test]
fn windows_keep_to_their_steps_and_score_each_once() {
    let series = Tensor::arange(40, (Kind::Float, Device::Cpu)).view([2, 20, 1]);
    let cases = [1, 3, 7, 30].into_iter().flat_map(|length| [1, 2, 7].map(|stride| (length, stride)));
    for ((length, stride), steps) in cases
        .filter(|(length, stride)| stride <= length)
        .flat_map(|case| [0..20, 0..2, 5..16, 19..20].map(|steps| (case, steps)))
    {
        let windows = Sequences::new(&[("x", &series)], length).unwrap();
        let counted = |source: Source| {
            let samples = source.load().unwrap();
            let x = samples.tensor("x").unwrap().squeeze_dim(3);
            assert!(
                (x.select(1, 0) + 20).equal(&x.select(1, 1))
                    && x.select(1, 0).max().double_value(&[]) < steps.end as f64
            );
            Vec::<i64>::try_from(
                x.select(1, 0).masked_select(&samples.tensor("counted").unwrap()).to_kind(Kind::Int64),
            )
            .unwrap()
        };
        let mut trained = sorted(counted(windows.for_training(steps.clone(), stride).unwrap()));
        let expected = all(steps.start as i64..steps.end as i64);
        trained.dedup();
        assert_eq!(
            (&trained, &counted(windows.for_scoring(steps.clone(), stride).unwrap())),
            (&expected, &expected)
        );
    }
    assert_says(
        Sequences::new(&[("x", &series)], 3).unwrap().for_training(0..20, 4).unwrap_err(),
        &["stride is 4", "left out"],
    );
}

#[test]
fn a_long_table_becomes_a_grid_or_names_its_fault() {
    let scratch = Scratch::new();
    let pivot = |text: &str| Panel::pivot(scratch.write("long.csv", text).into(), "id", "day", &["x"]);
    let panel = pivot("id,day,x\n10,1970-01-05,1\n9,1970-01-03,2\n10,1970-01-03,\n9,1970-01-05,4\n").unwrap();
    assert_eq!((panel.first_day, panel.values.size()), (2, vec![2, 3, 1]));
    assert_eq!(
        Vec::<f32>::try_from(panel.values.nan_to_num(-1.0, None, None).view([-1])).unwrap(),
        [2.0, -1.0, 4.0, -1.0, -1.0, 1.0]
    );
    assert_says(
        pivot("id,day,x\n1,2020-01-01,1\n1,2020-01-01,2\n").unwrap_err(),
        &["long.csv", "row 1", "the same"],
    );
    assert_says(pivot("id,day,x\n1,2020-01-01 00:00:00+02:00,1\n").unwrap_err(), &["row 0", "time zone"]);
    assert_says(
        pivot("id,day,x\n1,2020-01-01,1\n1,2202-01-02,2\n").unwrap_err(),
        &["row 1", "check column \"day\""],
    );
}
