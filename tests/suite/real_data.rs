//! Checks on real data sets, which `make test-data` runs.

use std::path::PathBuf;

use epochflow::prelude::*;

use crate::processes::Scratch;
use crate::support::*;

fn data(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("EPOCHFLOW_DATA").expect("run this through `make test-data`")).join(name)
}

fn with_mnist() -> Scratch {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(data("mnist"), scratch.path("mnist")).unwrap();
    scratch
}

#[test]
#[ignore = "needs the real data sets"]
fn mnist_follows_the_published_keras_run_on_threads_and_on_processes() {
    const PUBLISHED: [f64; 5] = [0.6381, 0.2162, 0.1306, 0.0906, 0.0685];
    let scratch = with_mnist();
    for (run, processes, workers) in [("one", 1, 1), ("threads", 1, 2), ("processes", 2, 1)] {
        scratch.train(processes, &format!("--train mnist --epochs 5 -w {workers} --log-samples --out {run}"));
        let epochs = scratch.lines(&format!("{run}/epochs.jsonl"));
        let losses: Vec<_> = epochs.iter().map(|line| line["loss"].as_f64().unwrap()).collect();
        println!("-n {processes} -w {workers}: {losses:.4?}");
        assert!(epochs.len() == 5 && epochs.iter().all(|line| line["rows"] == 60_000));
        // Six reruns in Keras lie within 10% of the published figures.
        assert!(losses.iter().zip(PUBLISHED).all(|(ours, theirs)| (ours / theirs - 1.0).abs() < 0.15));
        assert!((0.058..=0.076).contains(&losses[4]));

        let samples = scratch.samples(run);
        assert!(samples.len() == 300_000 && samples == scratch.samples("one"));
        assert!(
            samples
                .chunks(60_000)
                .all(|epoch| sorted(epoch.iter().map(|row| row[3] as i64).collect()) == all(0..60_000))
        );
    }
}

#[test]
#[ignore = "needs the real data sets"]
fn pytorch_gets_the_same_first_steps_on_mnist() {
    crate::pytorch::check_two_steps(
        &with_mnist(),
        "--train mnist/train-images-idx3-ubyte.gz",
        &data("mnist"),
    );
}

#[test]
#[ignore = "needs the real data sets"]
fn the_reported_test_accuracy_on_mnist_is_pytorchs() {
    crate::pytorch::check_evaluation(&with_mnist(), "--train mnist --eval mnist", &data("mnist"), 10_000);
}

#[test]
#[ignore = "needs the real data sets"]
fn the_classifier_passes_98_5_percent_on_mnist_in_five_epochs() {
    let scratch = with_mnist();
    scratch.classifier("--train mnist --eval mnist -w 2 --out run").succeeded();
    let last = &scratch.lines("run/epochs.jsonl")[4]["eval"];
    println!("{last}");
    assert!(last["rows"] == 10_000 && last["accuracy"].as_f64().unwrap() > 0.985);
}

#[test]
#[ignore = "needs the real data sets"]
fn digits_written_by_pandas_have_their_known_sums() {
    let model = |vars: &Vars| {
        let zero = vars.parameter("zero", &[], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| {
            let sum = |values: Tensor| Loss::counted(&(values.sum(None) + &zero), batch.len() as f64 / 503.0);
            Ok(sum(batch.floats("image", 784)?)?.named("pixels")
                + sum(batch.classes("label", 10)?)?.named("labels"))
        })
    };
    let report =
        run(Pipeline::read(data("same-digits/pandas.parquet")).batch(1000).train(model, Sgd::new(0.0)), 3)
            .unwrap();
    let sums: Vec<_> = report.epochs[0].heads.iter().map(|(_, sum)| sum.round()).collect();
    assert_eq!((report.epochs[0].rows, sums), (503, vec![12_148_064.0, 2206.0]));
}

#[test]
#[ignore = "needs the real data sets"]
fn parquet_files_from_many_writers_give_all_their_rows() {
    let index = std::fs::read_to_string(data("parquet-testing/INDEX.csv")).unwrap();
    let model = |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(0.0));
        Ok(move |_: &MicroBatch| Loss::global(&weight))
    };
    assert_eq!(index.lines().count(), 58);
    for line in index.lines().skip(1) {
        let fields: Vec<_> = line.split(',').collect();
        let trainer = |_| {
            Pipeline::read(data("parquet-testing").join(fields[0])).batch(500).train(model, Sgd::new(0.0))
        };
        let rows = run_over_tcp(2, 1, trainer).remove(0).map(|report| report.epochs[0].rows.to_string());
        match fields[1] {
            "0" => assert_says(rows.unwrap_err(), &["no rows"]),
            expected => assert_eq!(rows.unwrap(), expected, "{line}"),
        }
    }
}
