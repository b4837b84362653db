//! Checks on real data sets, which `make test-data` runs.

use std::path::PathBuf;

use epochflow::prelude::*;

use crate::finetune::{check_scores, finetune, import};
use crate::gpt::{check_first_losses, gpt};
use crate::processes::{RIVER, Scratch, WIDE_AND_DEEP, hugging_face};
use crate::support::*;
use crate::tokenize::check_tokenizers;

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
fn the_same_digits_train_to_the_same_bytes_from_every_format() {
    let scratch = Scratch::new();
    let mut models = Vec::new();
    std::os::unix::fs::symlink(data("same-digits"), scratch.path("digits")).unwrap();
    for entry in std::fs::read_dir(data("same-digits")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let image = if name.contains("csv") { "pixel*" } else { "image" };
        let prebatch = name.starts_with("prebatched");
        let source = Source::from(data("same-digits").join(&name));
        let samples =
            collect(Pipeline::read(if prebatch { source.prebatch_size(64) } else { source }), 3).unwrap().0;
        let sums = [samples.floats(image, 784), samples.classes("label", 10)]
            .map(|values| values.unwrap().sum(epochflow::tch::Kind::Double).double_value(&[]));
        assert_eq!((samples.len(), sums), (503, [12_148_064.0, 2206.0]), "{name}");

        let flags = format!("--image {image} {}", if prebatch { "--prebatch-size 64" } else { "" });
        scratch.train(1, &format!("--train digits/{name} {flags} --shuffle-buffer 0 --batch-size 100 --epochs 2 -w 2 --out {name}"));
        assert_eq!(scratch.lines(&format!("{name}/epochs.jsonl"))[1]["rows"], 503);
        models.extend(
            (!name.starts_with("spark"))
                .then(|| std::fs::read(scratch.path(&name).join("model.safetensors")).unwrap()),
        );
    }
    assert!(models.len() == 8 && models.iter().all(|model| *model == models[0]));
}

#[test]
#[ignore = "needs the real data sets"]
fn sparks_directories_have_pyarrows_values() {
    let hive = |name: &str| rows_of(data("spark-hive").join(format!("delta-0.8.0-{name}"))).unwrap();
    assert_eq!(hive("special-partition"), ["1|A/A", "2|B B"]);
    assert_eq!(hive("numeric-partition"), ["b|10|10.0", "a|9|9.9"]);
    assert_eq!(hive("null-partition"), ["1|A", "2|null"]);
    assert_eq!(
        hive("partitioned"),
        [
            "1|2020|1|1",
            "2|2020|2|3",
            "3|2020|2|5",
            "6|2021|12|20",
            "7|2021|12|20",
            "5|2021|12|4",
            "4|2021|4|5"
        ]
    );
    let vectors = [[3.0, 10.1, 3.0], [2.0, 1.1, 1.0], [1.0, 0.1, -1.0], [2.0, 4.1, 1.0]];
    for (name, order) in [
        ("clustering", [0, 1, 2, 2, 3]),
        ("binary-classification", [2, 1, 2, 1, 0]),
        ("regression", [0, 2, 2, 1, 3]),
        ("multiclass-classification", [2, 1, 2, 3, 0]),
        ("simple-ml-scaling", [2, 1, 2, 1, 0]),
    ] {
        let found = collect(Pipeline::read(data("spark-vectorudt").join(name)), 2)
            .unwrap()
            .0
            .tensor("features")
            .unwrap();
        assert_eq!(Vec::<Vec<f64>>::try_from(found).unwrap(), order.map(|at| vectors[at]), "{name}");
    }
}

#[test]
#[ignore = "needs the real data sets"]
fn parquet_files_have_their_published_values_and_published_csv_is_read_unedited() {
    for name in ["binary_packed", "byte_array", "encoding_optional_column", "encoding_required_column"] {
        let file = |ending| data(&format!("parquet-testing/delta_{name}{ending}"));
        let expected = csv::Reader::from_path(file("_expect.csv")).unwrap().into_records().map(|record| {
            record
                .unwrap()
                .iter()
                .map(|cell| if cell.is_empty() { "null" } else { cell })
                .collect::<Vec<_>>()
                .join("|")
        });
        let found = rows_of(file(".parquet")).unwrap();
        assert_eq!(found, expected.collect::<Vec<_>>(), "{name}");
        assert_eq!(rows_of(file("_expect.csv")).unwrap(), found, "{name}");
    }
    for (name, rows, first) in [
        ("adult/adult.data", 32_561, "39|State-gov|77516|"),
        ("adult/adult.test", 16_281, "25|Private|226802|"),
        ("river/river.csv", 4508, "2007|2003-09-15|0.7|"),
    ] {
        let found = rows_of(data(name)).unwrap();
        assert!(found.len() == rows && found[0].starts_with(first), "{name}");
    }
    assert_eq!(rows_of(data("river/obs_temp.csv")).unwrap()[0], "2012|2004-09-15|20.3");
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

#[test]
#[ignore = "needs the real data sets"]
fn wide_and_deep_learns_adult_from_the_published_files() {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(data("adult"), scratch.path("adult")).unwrap();
    scratch
        .run(
            WIDE_AND_DEEP,
            1,
            "--features adult --train adult/adult.data --eval adult/adult.test -w 2 --out run",
        )
        .succeeded();
    let result = scratch.json("run/eval.json");
    println!("{result}");
    assert_eq!(
        (&scratch.lines("run/epochs.jsonl")[0]["rows"], &result["rows"]),
        (&32_561.into(), &16_281.into())
    );
    assert!(result["auc"].as_f64().unwrap() >= 0.910 && result["accuracy"].as_f64().unwrap() >= 0.856);
}

#[test]
#[ignore = "needs the real data sets"]
fn the_river_network_halves_the_process_models_error() {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(data("river"), scratch.path("river")).unwrap();
    let flags = "--train river/river.csv --distances river/dist_matrix_real_4seg.npz --split-date 2005-09-14 -w 2 --out run";
    scratch.run(RIVER, 1, flags).succeeded();
    println!("{}", scratch.json("run/eval.json"));
    assert!(scratch.json("run/eval.json")["rmse"].as_f64().unwrap() < 1.7);
}

/// Writes the first rows of three of Banking77's classes as JSON Lines.
fn some_banking77(scratch: &Scratch) {
    for (split, count) in [("train", 24), ("test", 8)] {
        let mut reader = csv::Reader::from_path(data("banking77").join(format!("{split}.csv"))).unwrap();
        let rows: Vec<(String, String)> = reader.deserialize().map(Result::unwrap).collect();
        let lines = ["card_arrival", "exchange_rate", "lost_or_stolen_card"].iter().flat_map(|label| {
            let rows = rows.iter().filter(move |row| row.1 == *label).take(count);
            rows.map(|(text, label)| format!("{}\n", serde_json::json!({"text": text, "label": label})))
        });
        scratch.write(&format!("{split}.jsonl"), lines.collect::<String>());
    }
}

#[test]
#[ignore = "needs the real data sets, and models from the Hub"]
fn real_weights_train_and_load_back_in_their_own_libraries() {
    let scratch = Scratch::new();
    hugging_face("prepare", &scratch.path(""), &[]);
    some_banking77(&scratch);
    for (model, task, data) in [
        (
            "sentence-transformers/all-MiniLM-L6-v2",
            "text-classification --labels 3",
            "--train train.jsonl --eval test.jsonl",
        ),
        ("distilbert/distilgpt2", "causal-lm", "--train train.jsonl --eval test.jsonl"),
        ("timm/resnet18.a1_in1k", "image-classification --labels 3", "--train train --eval test"),
    ] {
        let name = model.split('/').next().unwrap();
        import(&scratch, &format!("{model} --task {task} --out {name}")).succeeded();
        let arguments =
            format!("--model {name} {data} --steps 6 --batch-size 8 --lr 3e-4 -w 2 --out {name}-run");
        finetune(&scratch, &arguments).succeeded();
    }
    let texts =
        ["sentence-transformers-run:text-classification:test.jsonl", "distilbert-run:causal-lm:test.jsonl"];
    check_scores(&scratch, &texts, 1e-5);
    check_scores(&scratch, &["timm-run:timm:test"], 2e-3);
}

#[test]
#[ignore = "needs tokenizers from the Hub"]
fn real_tokenizers_give_the_tokens_of_transformers() {
    check_tokenizers(&[
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilgpt2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "google-t5/t5-small",
    ]);
}

#[test]
#[ignore = "needs the real data sets"]
fn gpt_reaches_nanogpts_loss_on_shakespeare_and_begins_as_pytorch_does() {
    let scratch = Scratch::new();
    for name in ["train.txt", "val.txt"] {
        std::os::unix::fs::symlink(data("shakespeare").join(name), scratch.path(name)).unwrap();
    }
    check_first_losses(&scratch);
    // Each start stays well within the deadline of a test's process.
    for steps in [500, 1000, 1500, 2000] {
        gpt(
            &scratch,
            &format!(
                "--train train.txt --eval val.txt --steps 2000 --max-steps {steps} -w 2 --resume --out whole"
            ),
        )
        .succeeded();
    }
    let scores = scratch.json("whole/eval.json");
    println!("{scores}");
    assert!(scores["loss"].as_f64().unwrap() <= 1.92);
}

#[test]
#[ignore = "downloads a model"]
fn resnet_trains_from_timms_weights_and_torchvision_gives_our_accuracy() {
    let scratch = Scratch::new();
    scratch.vision("classes", &["60", "80"]);
    let weights = scratch.vision("pretrained", &[]);
    let start = format!("--init-weights {} --new-weights fc.*", weights.as_str().unwrap());
    scratch
        .run(
            crate::processes::RESNET,
            1,
            &format!("--train train --eval held {start} --epochs 6 --batch-size 30 -w 2 --out run"),
        )
        .succeeded();
    assert!(crate::resnet::check_scores(&scratch, "run", "64") > 0.6);
}
