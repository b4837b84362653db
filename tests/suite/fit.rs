//! The fit pass: a plain loop's values on any workers, of the training rows alone, and kept with the model.

use std::sync::Arc;

use epochflow::arrow::array::{ArrayRef, Float64Array, RecordBatch, StringArray};
use epochflow::data::Fit;
use epochflow::prelude::*;

use crate::processes::Scratch;
use crate::support::*;

fn amount(row: i64) -> Option<f64> {
    (row % 11 != 0).then(|| 1e9 + (row as f64).sin())
}

fn rows(rows: std::ops::Range<i64>) -> RecordBatch {
    let words: StringArray =
        rows.clone().map(|row| ["b", "a", "c", "c"].get(row as usize % 5).copied()).collect();
    let amounts: Float64Array = rows.clone().map(amount).collect();
    table([
        ("value", numbers(rows).column(0).clone()),
        ("amount", Arc::new(amounts) as ArrayRef),
        ("word", Arc::new(words)),
    ])
}

fn fitting() -> Pipeline {
    let fit = Fit::new().standardize("amount").rescale("value").index("word");
    Pipeline::read(Source::batches((0..20).map(|at| rows(50 * at..50 * at + 50))))
        .filter(|samples| Ok(mask(samples, |value| value < 900)))
        .fit(fit)
}

#[test]
fn it_gives_a_plain_loops_values_on_any_workers() {
    let amounts: Vec<_> = (0..900).filter_map(amount).map(|amount| amount - 1e9).collect();
    let mean = amounts.iter().sum::<f64>() / amounts.len() as f64;
    let deviation =
        (amounts.iter().map(|amount| (amount - mean).powi(2)).sum::<f64>() / amounts.len() as f64).sqrt();

    let (samples, report) = collect(fitting(), 1).unwrap();
    let fitted = report.weights.fitted();
    let found = report.weights.fitted().statistics("amount").unwrap()[0];
    assert!(
        found.count == 818
            && (found.mean - 1e9 - mean).abs() < 1e-6
            && (found.deviation - deviation).abs() < 1e-6
    );
    assert_eq!(fitted.vocabulary("word").unwrap().words(), ["c", "a", "b"]);
    let some = samples.slice(1, 4);
    assert_eq!(Vec::<i64>::try_from(some.tensor("word").unwrap()).unwrap(), [2, 1, 1, 0]);
    assert!(
        (some.tensor("amount").unwrap().double_value(&[0]) - (1_f64.sin() - mean) / deviation).abs() < 1e-5
    );
    assert_eq!(
        (
            samples.tensor("value").unwrap().double_value(&[899]),
            samples.column("amount").unwrap().null_count()
        ),
        (1.0, 82)
    );

    let trainer =
        |_| fitting().train(|vars| crate::gradients::network(vars, false), Sgd::new(0.0)).max_steps(0);
    let others = [run(trainer(0), 3), run(trainer(0), 8)].into_iter().chain(run_over_tcp(2, 2, trainer));
    others.for_each(|other| assert_eq!(other.unwrap().weights.fitted(), fitted));

    let lists = collect(
        Pipeline::read(Source::from(fixture("spark")).columns(["image"]))
            .fit(Fit::new().standardize("image")),
        2,
    );
    let scaled = lists.unwrap().0.floats("image", 16).unwrap();
    assert_close(
        &scaled.square().mean_dim(0, false, None),
        &scaled.get(0).ones_like(),
        1e-5,
        "each place's variance",
    );
}

#[test]
fn it_leaves_held_out_rows_alone_and_is_saved_with_the_model() {
    let scratch = Scratch::new();
    let model = |vars: &Vars| {
        let words = vars.parameter("words", &[vars.fitted().vocabulary("word")?.size()], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| {
            Loss::per_row(&(words.take(&batch.tensor("word")?) + batch.tensor("value")?))
        })
    };
    let trainer =
        || fitting().batch(100).train(model, Sgd::new(0.0)).out(scratch.path("run")).resume().quiet();
    let first = run(trainer().validation_split(0.3).max_steps(2), 2).unwrap();
    assert_eq!(first.weights.fitted().statistics("value").unwrap()[0].count + first.evaluations[0].rows, 900);
    assert_eq!(run(trainer().validation_split(0.3), 3).unwrap().weights.fitted(), first.weights.fitted());

    let range = first.weights.fitted().statistics("value").unwrap()[0];
    let mut flags = Flags::from(Cluster::workers(2));
    let scoring = trainer().eval_on(Source::batches([rows(450..451)]));
    flags.evaluate = true;
    let loss = in_time(|| scoring.run(flags)).unwrap().evaluations[0].loss;
    assert!((loss - (450.0 - range.min) / (range.max - range.min)).abs() < 1e-6);
    assert_eq!(Tensor::read_safetensors(scratch.path("run/model.safetensors")).unwrap()[0].1.size(), [4]);
}
