//! What the model reports, as a column of the next epoch, and sampling by weight.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use epochflow::Trainer;
use epochflow::arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, StringArray};
use epochflow::arrow::datatypes::Float32Type;
use epochflow::data::{Mixture, Sampler};
use epochflow::operators::*;
use epochflow::prelude::*;
use epochflow::timely::dataflow::operators::Probe;
use epochflow::timely::dataflow::operators::vec::Map;

use crate::processes::Scratch;
use crate::support::*;

fn blocks() -> Pipeline {
    Pipeline::read(Source::batches((0..6).map(|block| numbers(block * 10..block * 10 + 10))))
}

/// Reports `report(value, epoch)`, and notes what it has seen.
fn reporting(pipeline: Pipeline, witness: &Witness, report: fn(i64, u64) -> f32) -> Trainer {
    let inner = witness.model();
    let model = move |vars: &Vars| {
        let inner = inner(vars)?;
        Ok(move |batch: &MicroBatch| {
            let reports: Vec<_> = values(batch).iter().map(|&value| report(value, batch.epoch())).collect();
            batch.report("score", &Tensor::from_slice(&reports))?;
            inner(batch)
        })
    };
    pipeline.train(model, Sgd::new(0.1)).epochs(3).micro_batches(3)
}

fn score(value: i64, epoch: u64) -> f32 {
    ((value * (epoch as i64 + 3) + 1) % 5) as f32
}

fn only_hard(pipeline: Pipeline) -> Pipeline {
    pipeline.feedback_column("score").filter(|samples| {
        let scores = samples.column("score")?.as_primitive::<Float32Type>();
        Ok(scores.iter().map(|score| Some(score.is_none_or(|score| score >= 1.0))).collect())
    })
}

#[test]
fn a_filter_on_the_last_epochs_reports_waits_for_them_wherever_it_stands() {
    let places: [fn() -> Pipeline; 3] = [
        || only_hard(blocks()).shuffle_buffer(20).batch(8),
        || only_hard(blocks().shuffle_buffer(20)).batch(8),
        || only_hard(blocks().shuffle_buffer(20).batch(8)),
    ];
    for pipeline in places {
        let witness = Witness::default();
        run(reporting(pipeline(), &witness, score), 2).unwrap();
        let mut expected = all(0..60);
        for epoch in 0..3 {
            assert_eq!(sorted(witness.epoch(epoch)), expected);
            expected.retain(|&value| score(value, epoch) >= 1.0);
        }
        assert_same_and_resumable(|| reporting(pipeline(), &Witness::default(), score));
    }
}

#[test]
fn feedback_ends_with_a_run_of_steps_with_more_epochs_and_without_a_driver() {
    let pipeline = || only_hard(blocks()).batch(8);
    let whole =
        run(reporting(pipeline(), &Witness::default(), score).eval_on(Source::batches([numbers(0..9)])), 2)
            .unwrap();
    assert_eq!(whole.evaluations[2].rows, 9);
    let by_steps = run(reporting(pipeline(), &Witness::default(), score).steps(whole.steps), 3).unwrap();
    assert!(bytes(&by_steps.weights) == bytes(&whole.weights));

    let out = tempfile::tempdir().unwrap();
    let resumed = |epochs| {
        run(
            reporting(pipeline(), &Witness::default(), score).epochs(epochs).out(out.path()).resume(),
            epochs as usize,
        )
    };
    assert!(bytes(&[1, 2, 3].map(resumed)[2].as_ref().unwrap().weights) == bytes(&whole.weights));

    let arrived = Arc::new(Mutex::new(Vec::new()));
    let shared = arrived.clone();
    let plan = Plan::new(Source::batches([numbers(0..20)])).unwrap().batch_size(8).epochs(3);
    let model = |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| {
            batch.report("value", &(batch.floats("value", 1)? + batch.epoch() as f64 * 100.0))?;
            Loss::global(&weight)
        })
    };
    let executed = in_time(move || {
        Cluster::workers(2).execute(move |worker| {
            let arrived = shared.clone();
            worker.dataflow::<u64, _, _>(|scope| {
                Flow::build(scope, &plan, |flow| {
                    flow.feedback("value")
                        .map(move |one| arrived.lock().unwrap().push(one.value as i64 - one.id as i64))
                        .probe();
                    flow.partition().batch(flow).forward_backward(flow, model).allreduce(flow, Sgd::new(0.1))
                });
            });
            Ok(())
        })
    });
    executed.unwrap();
    assert_eq!(sorted(arrived.lock().unwrap().clone()), [[0; 20], [100; 20]].concat());
}

#[test]
fn a_report_that_is_missing_misshapen_or_no_weight_is_named() {
    let silent = Witness::default().train(blocks().feedback_column("score")).epochs(2);
    assert_warns(&run(silent, 2).unwrap(), &["no report of \"score\"", "MicroBatch::report"]);
    let negative =
        reporting(blocks().sampler(Sampler::by_feedback("score")), &Witness::default(), |value, _| {
            (value - 1) as f32
        });
    assert_says(
        run(negative, 2).unwrap_err(),
        &["reported -1 as \"score\" for \"batch 0 in memory\", row 0"],
    );
    let misshapen = |_: &Vars| {
        Ok(|batch: &MicroBatch| {
            batch.report("score", &Tensor::from(1.0)).and(Loss::global(&Tensor::from(1.0)))
        })
    };
    let with_weight = move |vars: &Vars| {
        let _ = vars.parameter("weight", &[], Init::Constant(0.0));
        misshapen(vars)
    };
    assert_says(
        run(blocks().train(with_weight, Sgd::new(0.1)), 1).unwrap_err(),
        &["the report \"score\" has the shape [] for 32 samples"],
    );
}

/// 200 rows in blocks of 50, sorted by class: 170 of "common", 26 of "rare" and 4 of "rarest".
fn weighted(weight: impl Fn(i64) -> Option<f64>) -> RecordBatch {
    let class = |value| ["common", "rare", "rarest"][usize::from(value >= 170) + usize::from(value >= 196)];
    table([
        ("value", Arc::new(Int64Array::from_iter_values(0..200)) as ArrayRef),
        ("weight", Arc::new((0..200).map(weight).collect::<Float64Array>())),
        ("class", Arc::new(StringArray::from_iter_values((0..200).map(class)))),
    ])
}

fn counts(values: Vec<i64>) -> BTreeMap<i64, f64> {
    values.into_iter().fold(BTreeMap::new(), |mut counts, value| {
        *counts.entry(value).or_default() += 1.0;
        counts
    })
}

#[test]
fn a_sampler_draws_its_exact_size_in_the_proportions_of_the_weights() {
    let scratch = Scratch::new();
    write_parquet(&scratch.path("data.parquet"), &weighted(|value| Some((value % 4) as f64)), 50);
    let pipeline = |sampler: Sampler| {
        Pipeline::read(scratch.path("data.parquet")).sampler(sampler).shuffle_buffer(100).batch(50)
    };

    let witness = Witness::default();
    let trainer = witness.train(pipeline(Sampler::by_column("weight").num_samples(450))).epochs(40);
    let report = run(trainer.out(scratch.path("run")).log_samples(), 3).unwrap();
    assert_says(
        report.warnings.join("\n"),
        &["each epoch draws 450 samples from 200 rows by the weights in \"weight\""],
    );
    assert!(report.epochs.iter().all(|epoch| (epoch.rows, epoch.audit.planned) == (450, 450)));
    assert!(
        counts(witness.epoch(0)).iter().all(|(value, count)| (count - 1.5 * (value % 4) as f64).abs() < 1.1)
    );
    let means = counts((0..40).flat_map(|epoch| witness.epoch(epoch)).collect());
    assert_eq!(means.len(), 150);
    assert!(
        means.iter().all(|(value, count)| (count / 40.0 - 1.5 * (value % 4) as f64).abs() < 0.35),
        "{means:?}"
    );
    assert_says(scratch.tool("audit run").succeeded().stdout, &["epoch 39: passed", "the sample log agrees"]);

    let witness = Witness::default();
    run(witness.train(pipeline(Sampler::by_class("class").num_samples(600))), 2).unwrap();
    for class in [0..170, 170..196, 196..200] {
        let drawn = witness.epoch(0).into_iter().filter(|value| class.contains(value)).count();
        assert!((185..=215).contains(&drawn), "{drawn} of {class:?}");
    }
    // The block with both rare classes has two thirds of the draws, and must not fill a window by itself.
    assert!(
        witness.steps()[..].iter().filter(|(_, batch)| batch.iter().any(|&value| value >= 196)).count() >= 9
    );
    assert_same_and_resumable(|| {
        Witness::default().train(pipeline(Sampler::by_class("class"))).epochs(2).micro_batches(3)
    });
}

#[test]
fn a_sampler_never_draws_the_validation_split_and_evaluation_takes_each_row_once() {
    let samplers = [Sampler::by_column("weight"), Sampler::by_class("class"), Sampler::by_feedback("score")];
    for sampler in samplers {
        let witness = Witness::default();
        let data = || Pipeline::read(Source::batches([weighted(|value| Some(value as f64))]));
        let report =
            run(reporting(data().sampler(sampler).batch(500), &witness, score).validation_split(0.25), 2)
                .unwrap();
        let plain = run(Witness::default().train(data().batch(500)).validation_split(0.25), 1).unwrap();
        assert_eq!(report.evaluations[2].rows, plain.evaluations[0].rows);
        assert!(
            report.epochs.iter().all(|epoch| (epoch.rows, epoch.audit.dropped) == (plain.epochs[0].rows, 0))
        );
    }
}

#[test]
fn the_audit_notices_a_planned_draw_that_is_lost() {
    let pipeline = Pipeline::read(Source::batches([weighted(|_| Some(1.0))]))
        .sampler(Sampler::by_column("weight").num_samples(400));
    let without_repeats = pipeline.operator(|stream, _| {
        stream.map(|samples| {
            // A repeat has an id of its own.
            let rows = samples.ids().iter().zip(values(&samples));
            samples.split(&rows.map(|(&id, &value)| Some(id == value as u64)).collect()).unwrap().0
        })
    });
    assert_says(
        run(Witness::default().train(without_repeats), 2).unwrap_err(),
        &["the audit of epoch 0 failed", "were lost"],
    );
}

#[test]
fn weights_that_cannot_be_drawn_by_are_refused_before_training() {
    let refused = |source: Source, sampler, parts| {
        let witness = Witness::default();
        assert_says(run(witness.train(Pipeline::read(source).sampler(sampler)), 2).unwrap_err(), parts);
        assert!(witness.steps().is_empty());
    };
    let with = |weight: fn(i64) -> Option<f64>| Source::batches([weighted(weight)]);
    let by_weight = || Sampler::by_column("weight");
    let late = Pipeline::read(with(|_| Some(1.0)))
        .filter(|samples| Ok(mask(samples, |_| true)))
        .sampler(by_weight());
    assert_says(run(Witness::default().train(late), 1).unwrap_err(), &["put it right after `read`"]);
    refused(
        with(|value| Some(150.0 - value as f64)),
        by_weight(),
        &["row 151", "the weight in \"weight\" is -1"],
    );
    refused(with(|value| (value != 7).then_some(1.0)), by_weight(), &["row 7", "null"]);
    refused(with(|_| Some(0.0)), by_weight(), &["the weights add up to 0"]);
    refused(with(|_| Some(1.0)), Sampler::by_column("class"), &["column \"class\" is Utf8"]);
    refused(with(|_| Some(1.0)), Sampler::by_class("label"), &["the sampler", "\"label\""]);
    refused(with(|_| Some(1.0)), by_weight().num_samples(0), &["num_samples is 0"]);
    refused(
        Mixture::by_rows().source("only", with(|_| Some(1.0)), 1.0).into(),
        by_weight(),
        &["a sampler and a mixture"],
    );

    let out = tempfile::tempdir().unwrap();
    let trainer = |sampler| {
        Witness::default()
            .train(Pipeline::read(with(|_| Some(1.0))).sampler(sampler))
            .out(out.path())
            .resume()
    };
    run(trainer(by_weight()).max_steps(1), 1).unwrap();
    assert_says(run(trainer(by_weight().num_samples(9)), 1).unwrap_err(), &["cannot resume: sampler was"]);
}

#[test]
fn more_draws_than_rows_are_shuffled_together_and_skipped_rows_get_no_share() {
    let files = [0..100, 100..200]
        .map(|rows| weighted(|value| (value < 170 || value % 2 == 0).then_some(1.0)).slice(rows.start, 100));
    let source = Source::batches(files).nulls("weight", epochflow::data::Nulls::Skip);
    let witness = Witness::default();
    let pipeline = Pipeline::read(source).sampler(Sampler::by_class("class").num_samples(3000)).batch(300);
    run(witness.train(pipeline), 2).unwrap();
    let trained = witness.epoch(0);
    assert_eq!(trained.len(), 3000);
    let rarest = trained.iter().filter(|&&value| value >= 196).count();
    assert!(rarest.abs_diff(1000) <= 2, "{rarest}");
    for batch in trained.chunks(300) {
        assert!((20..100).contains(&batch.iter().filter(|&&value| value < 100).count()));
    }
}

#[test]
fn feedback_warns_without_a_count_of_micro_batches_and_replaces_no_column() {
    let model = |vars: &Vars| {
        let guess = vars.parameter("guess", &[1], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| {
            let losses = (batch.floats("value", 1)? - &guess).square().view([-1]);
            batch.report("score", &losses)?;
            Loss::per_row(&losses)
        })
    };
    let with = |name| run(blocks().feedback_column(name).train(model, Sgd::new(0.1)), 2);
    assert_warns(&with("score").unwrap(), &["can change which rows are trained", "--micro-batches"]);
    assert_says(with("value").unwrap_err(), &["would replace", "\"value\""]);
}
