//! Evaluation and prediction: each row once, and the value of the whole set on any workers.

use std::fs::File;
use std::sync::Arc;

use epochflow::arrow::array::Int64Array;
use epochflow::metrics::*;

use epochflow::prelude::*;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use crate::gradients::network;
use crate::processes::Scratch;
use crate::support::*;

/// The highest prediction, which no sum gives.
#[derive(Debug)]
struct Highest;

impl Metric for Highest {
    fn measure(&self, prediction: &Tensor, _: &Tensor) -> Result<Vec<f64>> {
        Ok(vec![prediction.max().double_value(&[])])
    }

    fn merge(&self, total: &mut Vec<f64>, state: &[f64]) {
        *total = vec![total.iter().fold(state[0], |highest, value| highest.max(*value))];
    }

    fn value(&self, total: &[f64]) -> f64 {
        total[0]
    }
}

#[test]
fn seven_rows_give_the_same_metrics_on_any_workers() {
    const LOGITS: [f32; 7] = [2.0, -1.0, 0.5, 0.5, -3.0, 4.0, -1.0];
    const TARGETS: [f32; 7] = [1.0, 0.0, 1.0, 0.0, 0.0, 1.0, 0.0];
    let model = |vars: &Vars| {
        let zero = vars.parameter("zero", &[], Init::Constant(0.0));
        let binary = [
            vars.metric("accuracy", BinaryAccuracy::LOGITS),
            vars.metric("auc", Auc),
            vars.metric("highest", Highest),
        ];
        let classes = [vars.metric("first", Accuracy), vars.metric("top2", TopK::new(2))];
        let rmse = vars.metric("rmse", Rmse);
        Ok(move |batch: &MicroBatch| {
            let [logits, targets] =
                [LOGITS, TARGETS].map(|all| Tensor::from_slice(&all).take(&batch.tensor("value").unwrap()));
            binary.iter().try_for_each(|meter| meter.update(&logits, &targets, batch))?;
            let scores = Tensor::stack(&[logits.zeros_like(), logits.shallow_clone(), logits.ones_like()], 1);
            classes.iter().try_for_each(|meter| {
                meter.update(&scores, &targets.gt(0.5).to_kind(epochflow::tch::Kind::Int64), batch)
            })?;
            rmse.update(&logits, &(&targets / &targets), batch)?;
            let positives =
                Loss::counted(&(&logits * &targets).sum(None), targets.sum(None).double_value(&[]))?;
            Ok(Loss::per_row(&(logits + &zero))?.named("all") + positives.named("positives").weighted(3.0))
        })
    };
    let trainer =
        |_| counting(7).batch(3).train(model, Sgd::new(0.0)).eval_on(Source::batches([numbers(0..7)]));
    let mut reports: Vec<_> = [1, 2, 3, 8].map(|workers| run(trainer(0), workers)).into();
    reports.extend(run_over_tcp(2, 2, trainer));
    for report in reports {
        let [found] = &report.unwrap().evaluations[..] else { panic!("one epoch has one evaluation") };
        let found =
            (found.rows, found.loss, found.heads.iter().chain(&found.metrics).map(|(_, value)| *value));
        let expected = [
            2.0 / 7.0,
            6.5 / 3.0,
            6.0 / 7.0,
            11.5 / 12.0,
            4.0,
            2.0 / 7.0,
            6.0 / 7.0,
            (10.25_f64 / 3.0).sqrt(),
        ];
        assert!(found.0 == 7 && (found.1 - (2.0 / 7.0 + 6.5)).abs() < 1e-12);
        assert!(
            found.2.clone().count() == 8
                && found.2.clone().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-12),
            "{:?}",
            Vec::from_iter(found.2)
        );
    }
}

#[test]
fn evaluating_does_not_change_the_model_and_happens_when_asked() {
    let trainer = || {
        counting(40).batch(10).train(|vars| network(vars, true), Adam::new(0.01)).epochs(3).micro_batches(2)
    };
    let plain = bytes(&run(trainer(), 2).unwrap().weights);
    for (interval, expected) in [
        (Length::Steps(5), vec![5, 10, 12]),
        (Length::Epochs(0.5), vec![2, 4, 6, 8, 10, 12]),
        (Length::Epochs(1.3), vec![6, 11, 12]),
    ] {
        let evaluating = || trainer().eval_on(Source::batches([numbers(40..51)])).eval_every(interval);
        let report = run(evaluating(), 3).unwrap();
        let apart = run_over_tcp(2, 1, |_| evaluating()).remove(1).unwrap();
        assert_eq!(report.evaluations.iter().map(|one| one.steps).collect::<Vec<_>>(), expected);
        assert!(bytes(&report.weights) == plain && report.evaluations == apart.evaluations);
        // Each is that of the model after exactly so many steps.
        let stopped = run(evaluating().eval_every(Length::Steps(99)).max_steps(expected[0]), 1).unwrap();
        assert_eq!(stopped.evaluations[..], report.evaluations[..1]);
    }
}

#[test]
fn a_validation_split_is_never_trained_or_augmented_and_follows_the_seed() {
    let split = |seed, workers| {
        let shift = |samples: &Samples| {
            samples.records_with(
                "value",
                Arc::new(Int64Array::from_iter_values(values(samples).iter().map(|value| value + 1000))),
            )
        };
        let witness = Witness::default();
        let trainer = witness.train(counting(1000).augment(shift).batch(64)).validation_split(0.2);
        let report = run(trainer.seed(seed).epochs(2).eval_every(Length::Epochs(2.0)), workers).unwrap();
        let (held_out, first): (Vec<_>, Vec<_>) =
            sorted(witness.epoch(0)).into_iter().partition(|&value| value < 1000);
        assert_eq!(
            (report.evaluations[0].rows, sorted(witness.epoch(1))),
            (held_out.len() as u64, first.clone())
        );
        assert_eq!(
            sorted(first.iter().map(|value| value - 1000).chain(held_out.clone()).collect()),
            all(0..1000)
        );
        held_out
    };
    let held_out = split(1, 1);
    assert!((160..240).contains(&held_out.len()) && held_out == split(1, 3) && held_out != split(2, 1));
}

struct Doubler(Tensor);

impl Model for Doubler {
    fn loss(&self, _: &MicroBatch) -> Result<Loss> {
        Loss::global(&-&self.0)
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        Predictions::new()
            .tensor("doubled", &(batch.tensor("value")? * &self.0).to_kind(epochflow::tch::Kind::Int64))
    }
}

#[test]
fn eleven_rows_get_one_prediction_each_from_the_saved_model() {
    let scratch = Scratch::new();
    let files = counting_files(&[5, 6], 2);
    let build = |vars: &Vars| Ok(Doubler(vars.parameter("factor", &[], Init::Constant(1.0))));
    let trainer = || counting(1).batch(5).train(build, Sgd::new(1.0)).out(scratch.path("run")).quiet();
    run(trainer(), 1).unwrap();

    let mut flags = Flags::from(Cluster::workers(4));
    let trainer = trainer();
    flags.predict = true;
    flags.eval = vec![files.path().into()];
    flags.keys = vec!["value".into()];
    in_time(|| trainer.run(flags)).unwrap();
    let file = File::open(scratch.path("run/predictions/part-000000.parquet")).unwrap();
    let found = ParquetRecordBatchReader::try_new(file, 100).unwrap().next().unwrap().unwrap();
    assert_eq!(&found["value"], numbers(0..11).column(0));
    assert_eq!(&found["doubled"], numbers((0..11).map(|value| 2 * value)).column(0));
    assert_eq!(found["sample_id"].to_data().buffer::<u64>(0), Vec::from_iter(0..11));
}

/// Writes its parameter in place, but only outside training.
struct Clamper(Tensor);

impl Model for Clamper {
    fn loss(&self, _: &MicroBatch) -> Result<Loss> {
        let square = self.0.square();
        if !square.requires_grad() {
            let _ = self.0.shallow_clone().clamp_(0.0, 0.5);
        }
        Loss::global(&square)
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        Predictions::new()
            .tensor("scaled", &(batch.tensor("value")? * self.0.shallow_clone().clamp_(0.0, 0.5)))
    }
}

#[test]
fn a_parameter_that_is_changed_in_place_outside_training_is_named() {
    let scratch = Scratch::new();
    let files = counting_files(&[4], 2);
    let build = |vars: &Vars| Ok(Clamper(vars.parameter("factor", &[], Init::Constant(1.0))));
    let trainer = || counting(4).batch(4).train(build, Sgd::new(0.1)).quiet();
    let message = ["changed the parameter \"factor\" in place"];
    assert_says(run(trainer().eval_on(Source::files([files.path()])), 1).unwrap_err(), &message);

    run(trainer().out(scratch.path("run")), 1).unwrap();
    let mut flags = Flags::from(Cluster::workers(1));
    flags.predict = true;
    flags.eval = vec![files.path().into()];
    let trainer = trainer().out(scratch.path("run"));
    assert_says(in_time(|| trainer.run(flags)).unwrap_err(), &message);
}

#[test]
fn metrics_refuse_what_would_give_a_plausible_wrong_number() {
    let scores = Tensor::from_slice(&[0.2, 0.7, 0.9]);
    let classes = Tensor::from_slice(&[0_i64, 1, 2]);
    assert_says(Auc.measure(&scores, &classes).unwrap_err(), &["a target is 2"]);
    assert_says(Accuracy.measure(&scores, &classes).unwrap_err(), &["use BinaryAccuracy"]);
    assert_says(TopK::new(0).measure(&scores, &classes).unwrap_err(), &["choose 1 or more"]);
    assert_eq!(BinaryAccuracy::PROBABILITIES.measure(&scores, &classes.clamp_max(1)).unwrap(), [3.0, 3.0]);
    assert_says(
        run(Witness::default().train(counting(3)).validation_split(1e-9), 2).unwrap_err(),
        &["no row was left"],
    );
}

#[test]
fn held_out_files_are_read_as_the_training_data_is() {
    use epochflow::data::{Csv, Nulls};

    let scratch = Scratch::new();
    let train = scratch.write("train.csv", "x\n1\n");
    let held = scratch.write("held.csv", "x\n2\n-999\n");
    let loss = |attach: fn(epochflow::Trainer, Source) -> epochflow::Trainer, held: Source| {
        let source = Source::from(&train).csv(Csv::default().missing(["-999"])).nulls("x", Nulls::fill(4));
        let model = |vars: &Vars| {
            let zero = vars.parameter("zero", &[], Init::Constant(0.0));
            Ok(move |batch: &MicroBatch| Loss::per_row(&(batch.floats("x", 1)? + &zero)))
        };
        let trainer = attach(Pipeline::read(source).train(model, Sgd::new(0.0)), held);
        run(trainer, 2).unwrap().evaluations.pop().unwrap().loss
    };
    for attach in [epochflow::Trainer::eval_on, epochflow::Trainer::test_on] {
        assert_eq!(loss(attach, Source::from(&held)), 3.0);
        assert_eq!(loss(attach, Source::from(&held).nulls("x", Nulls::fill(8))), 5.0);
    }
}
