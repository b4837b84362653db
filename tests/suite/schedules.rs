//! Schedules, as the rates that real runs use.

use std::f64::consts::PI;

use epochflow::optim::schedule::*;
use epochflow::prelude::*;

use crate::processes::Scratch;
use crate::support::*;

fn rates(pipeline: Pipeline, base: f64, schedule: impl Schedule, epochs: u64, workers: usize) -> Vec<f64> {
    let scratch = Scratch::new();
    let recipe = Recipe::new(Sgd::new(base)).schedule(schedule);
    let model = |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(0.0));
        Ok(move |_: &MicroBatch| Loss::global(&-&weight))
    };
    let report = run(pipeline.train(model, recipe).epochs(epochs).out(scratch.path("run")), workers).unwrap();
    let rates: Vec<_> =
        scratch.lines("run/steps.jsonl").iter().map(|line| line["lr"].as_f64().unwrap()).collect();
    // The gradient is −1, so the weight is the sum of the rates that were really used.
    let weight = report.weights.tensors().unwrap()["weight"].double_value(&[]);
    assert!((weight / rates.iter().sum::<f64>() - 1.0).abs() < 1e-5);
    rates
}

#[track_caller]
fn assert_rates(found: impl IntoIterator<Item = f64>, expected: impl IntoIterator<Item = f64>) {
    let found = Vec::from_iter(found);
    let expected = Vec::from_iter(expected);
    let close = |(found, expected): (&f64, &f64)| (found - expected).abs() <= 1e-12 * expected + 1e-18;
    assert!(
        found.len() == expected.len() && found.iter().zip(&expected).all(close),
        "{found:?} is not {expected:?}"
    );
}

#[test]
fn horovods_own_test_gives_its_rates_in_both_of_its_meanings() {
    // Four Horovod workers with batches of 2, and five steps an epoch.
    let warmup = || Ranges::new().warmup(5, Warmup::FromBatchSize(2));
    let last = |ranges: Ranges| ranges.custom(15..20, |epoch| epoch);
    let new = rates(
        counting(37).batch(8),
        0.4,
        last(warmup().exponential(5..10, 0.1).exponential(10..15, 0.01)),
        22,
        3,
    );
    let old =
        rates(counting(37).batch(8), 0.4, last(warmup().constant(5..10, 0.1).constant(10..15, 0.01)), 22, 1);

    assert_rates(new[..25].to_vec(), (1..=25).map(|step| 0.1 * (1.0 + f64::from(step) / 5.0 * 3.0 / 5.0)));
    assert_eq!(new[..25], old[..25]);
    let by_step = |multipliers: &[f64]| multipliers.iter().flat_map(|one| [0.4 * one; 5]).collect::<Vec<_>>();
    assert_rates(new[25..75].to_vec(), by_step(&[1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1.0, 1e-2, 1e-4, 1e-6, 1e-8]));
    assert_rates(old[25..75].to_vec(), by_step(&[[0.1; 5], [0.01; 5]].concat()));
    assert_rates(new[75..].to_vec(), by_step(&[15.0, 16.0, 17.0, 18.0, 19.0, 19.0, 19.0]));
}

#[test]
fn the_last_range_wins_and_a_smooth_one_keeps_its_last_rate() {
    let ranges =
        Ranges::new().constant(1..4, 7.0).custom(2..=2, |at| at).smooth().custom(4..5, |at| at).smooth();
    assert_rates(
        rates(counting(4).batch(2), 1.0, ranges, 6, 2),
        [1.0, 1.0, 7.0, 7.0, 2.0, 2.5, 7.0, 7.0, 4.0, 4.5, 4.5, 4.5],
    );
    assert_rates(
        rates(counting(4).batch(2), 1.0, Ranges::new().warmup(1, Warmup::FromRate(0.2)), 2, 1),
        [0.6, 1.0, 1.0, 1.0],
    );
}

#[test]
fn piecewise_rates_are_tensorflows_and_boundaries_must_rise() {
    let schedule = Piecewise::new(&[2, 5], &[1.0, 0.5, 0.25]).unwrap();
    assert_rates(
        rates(counting(8).batch(1), 9.0, schedule, 1, 2),
        [1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.25, 0.25],
    );
    assert_says(
        Piecewise::new(&[1750, 3500, 1050], &[1.0; 4]).unwrap_err(),
        &["1050 after 3500", "must rise"],
    );
    assert_says(Piecewise::new(&[1], &[1.0]).unwrap_err(), &["one rate more"]);
}

#[test]
fn linear_and_cosine_decay_follow_their_formulas() {
    let linear = Decay::linear(Length::Steps(6)).warmup(Length::Steps(2)).floor(0.2);
    assert_rates(rates(counting(8).batch(1), 1.0, linear, 1, 1), [0.5, 1.0, 1.0, 0.8, 0.6, 0.4, 0.2, 0.2]);
    let cosine = rates(counting(7).batch(2), 2.0, Decay::cosine(Length::Epochs(2.0)), 2, 2);
    assert_rates(cosine, (0..8).map(|step| 1.0 + (PI * f64::from(step) / 8.0).cos()));
    let mixed =
        Recipe::new(Sgd::new(1.0)).schedule(Decay::linear(Length::Steps(6)).warmup(Length::Epochs(1.0)));
    assert_says(
        run(counting(1).train(Witness::default().model(), mixed), 1).unwrap_err(),
        &["in the same unit"],
    );
}

#[test]
fn behind_a_filter_progress_is_that_of_the_source_on_any_workers() {
    let files = counting_files(&[400], 20);
    let progress = |workers| {
        let kept = Pipeline::read(files.path())
            .shuffle_buffer(100)
            .filter(|samples| Ok(mask(samples, |value| value % 4 == 0)));
        rates(kept.batch(5), 1.0, Ranges::new().custom(.., |at| at).smooth(), 2, workers)
    };
    let alone = progress(1);
    assert_eq!(alone, progress(3));
    assert!(alone.len() == 40 && alone.is_sorted());
    assert!(alone.iter().zip(0..).all(|(at, step)| (at - f64::from(step) / 20.0).abs() < 0.05), "{alone:?}");
}
