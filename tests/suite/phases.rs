//! Runs that are measured in steps, and runs of several phases.

use epochflow::callbacks::{EarlyStopping, Goal};
use epochflow::optim::schedule::Decay;
use epochflow::prelude::*;
use serde_json::json;

use crate::gradients::{network, scalar};
use crate::processes::Scratch;
use crate::resume::check_every_step;
use crate::support::*;

fn data(values: std::ops::Range<i64>, batch: u64) -> Pipeline {
    Pipeline::read(Source::batches([numbers(values)])).shuffle_buffer(0).batch(batch)
}

#[test]
fn a_run_in_steps_takes_as_many_epochs_as_it_needs() {
    for (steps, epochs) in [(7, vec![25, 25, 10]), (6, vec![25, 25]), (0, vec![])] {
        let report = run(Witness::default().train(counting(25).batch(10)).steps(steps), 3).unwrap();
        assert_eq!(report.epochs.iter().map(|epoch| epoch.rows).collect::<Vec<_>>(), epochs);
    }
    let nothing = counting(25).filter(|samples| Ok(mask(samples, |_| false)));
    assert_says(
        run(Witness::default().train(nothing).steps(1), 2).unwrap_err(),
        &["--steps is never reached"],
    );
}

#[test]
fn each_phase_has_its_own_data_optimizer_schedule_and_frozen_parameters() {
    let model = |vars: &Vars| {
        let [a, b] = ["a", "b"].map(|name| vars.parameter(name, &[1], Init::Constant(0.0)));
        Ok(move |batch: &MicroBatch| Loss::per_row(&(batch.floats("value", 1)? - &a - &b).square()))
    };
    // The same as a loop: each step's mean value and rate, and which parameter it trains.
    let phases = [
        (0, vec![(1.5, 0.1), (4.5, 0.1), (1.5, 0.1)]),
        (1, vec![(11.0, 0.2), (13.0, 0.15), (11.0, 0.1), (13.0, 0.05)]),
        (0, vec![(0.5, 0.1)]),
    ];
    let mut expected = [0.0; 2];
    for (trained, steps) in phases {
        let mut velocity = 0.0;
        for (mean, rate) in steps {
            velocity = 0.5 * velocity + 2.0 * (expected[0] + expected[1] - mean);
            expected[trained] -= rate * velocity;
        }
    }

    let scratch = Scratch::new();
    let recipe = |rate, frozen| Recipe::new(Sgd::new(rate).momentum(0.5)).freeze(frozen);
    let trainer = |_| {
        let first = data(0..6, 4).train(model, recipe(0.1, "b")).steps(3).out(scratch.path("run"));
        let second = first
            .then(data(10..14, 3), recipe(0.2, "a").schedule(Decay::linear(Length::Epochs(2.0))))
            .epochs(2);
        second.then(data(0..2, 2), recipe(0.1, "b"))
    };
    for report in run_over_tcp(2, 2, trainer) {
        let report = report.unwrap();
        assert!(
            ["a", "b"]
                .into_iter()
                .zip(expected)
                .all(|(name, value)| (scalar(&report, name) - value).abs() < 1e-5)
        );
    }
    let places =
        scratch.lines("run/steps.jsonl").into_iter().map(|line| json!([line["phase"], line["epoch"]]));
    assert_eq!(
        json!(places.collect::<Vec<_>>()),
        json!([[0, 0], [0, 0], [0, 1], [1, 2], [1, 2], [1, 3], [1, 3], [2, 4]])
    );
}

#[test]
fn a_run_of_phases_resumes_at_every_step_of_each() {
    let held_out = || Source::batches([numbers(500..531)]);
    check_every_step(|| {
        let first = counting(50).batch(20).train(|vars| network(vars, true), Adam::new(0.05)).steps(5);
        let first = first.eval_on(held_out()).eval_every(Length::Steps(2));
        let second = first.callback(EarlyStopping::new(Goal::highest("loss"), 9));
        let second =
            second.then(data(50..99, 16), Recipe::new(Sgd::new(0.01).momentum(0.9)).freeze("0.*")).epochs(2);
        second.then(counting(60).batch(25), Adam::new(0.01)).epochs(2).validation_split(0.2)
    });
}

#[test]
fn a_mistake_in_a_later_phase_shows_before_the_first_step() {
    let witness = Witness::default();
    let first = || witness.train(counting(10));
    assert_says(
        run(first().then(Pipeline::read("nowhere"), Sgd::new(0.1)), 1).unwrap_err(),
        &["phase 1", "nowhere"],
    );
    let recipe = Recipe::new(Sgd::new(0.1)).freeze("nothing");
    assert_says(
        run(first().then(counting(10), recipe), 2).unwrap_err(),
        &["phase 1", "no parameter matches"],
    );
    assert!(witness.steps().is_empty());
}

#[test]
fn training_on_a_later_phases_validation_rows_gets_a_warning() {
    let trainer =
        Witness::default().train(counting(50)).then(counting(50), Sgd::new(0.1)).validation_split(0.3);
    assert_says(
        run(trainer, 1).unwrap().warnings.concat(),
        &["phase 0 trains on rows that phase 1 validates on"],
    );
}
