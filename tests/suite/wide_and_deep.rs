//! The Wide & Deep program as a user runs it.

use std::fs;

use epochflow::tch::Tensor;
use serde_json::{Value, json};

use crate::processes::{Ended, Scratch, WIDE_AND_DEEP, python};
use crate::support::*;

const FEATURES: &str = r#"
label = { column = "label" }
group = "display_id"
leak = "is_leak"
reading = { prebatch_size = 16 }
training = { global_batch_size = 32, num_epochs = 2, deep_hidden_units = [9, 5], deep_learning_rate = 0.3 }

[features]
ad = { kind = "identity", buckets = 40, embedding = 4 }
hour = { kind = "identity", buckets = 3 }
topics = { kind = "identity", buckets = 9, embedding = 3, separators = " ,[]" }
views = { kind = "numeric" }
"#;

fn with_clicks() -> Scratch {
    let scratch = Scratch::new();
    python("clicks.py", &[&scratch.path("")]);
    scratch.write("features.toml", FEATURES);
    scratch
}

fn launch(scratch: &Scratch, processes: usize, arguments: &str) -> Ended {
    scratch.run(WIDE_AND_DEEP, processes, &format!("--features features.toml {arguments}"))
}

fn log(scratch: &Scratch, name: &str) -> Vec<Value> {
    let text = fs::read_to_string(scratch.path(name)).unwrap();
    text.lines().map(|line| serde_json::from_str(line.strip_prefix("DLLL ").unwrap()).unwrap()).collect()
}

#[test]
fn every_format_and_cluster_gives_the_same_model_and_pytorch_gets_its_scores() {
    let scratch = with_clicks();
    let common = "--shuffle-buffer 0 --micro-batches 4 --deep_dropout 0.1 --deep_warmup_epochs 0.5 --linear_l1_regularization 0.01";
    launch(
        &scratch,
        1,
        &format!("{common} --train clicks.parquet --eval clicks.csv --eval_batch_size 10 --out a -w 3"),
    )
    .succeeded();
    launch(&scratch, 2, &format!("{common} --train clicks.csv --out b -w 2 --reader_num_threads 3"))
        .succeeded();
    launch(
        &scratch,
        1,
        &format!("{common} --train part* --model_dir c --max-steps 9 --prefetch_buffer_size 0"),
    )
    .succeeded();
    launch(&scratch, 2, &format!("{common} --train part* --model_dir c")).succeeded();
    assert!(["b", "c"].iter().all(
        |run| scratch.bytes(&format!("{run}/model.safetensors")) == scratch.bytes("a/model.safetensors")
    ));
    let rates: Vec<_> = scratch
        .lines("c/steps.jsonl")
        .iter()
        .take(6)
        .map(|line| line["lr"].as_f64().unwrap() / 0.3)
        .collect();
    assert!(
        rates.iter().zip(0..).all(|(rate, step)| (rate - (f64::from(step) / 3.5).min(1.0)).abs() < 1e-9),
        "{rates:?}"
    );
    let wide = Tensor::read_safetensors(scratch.path("a/model.safetensors"))
        .unwrap()
        .into_iter()
        .find(|(name, _)| name == "wide.tables.ad.weight");
    assert!(
        (1..40).contains(&wide.unwrap().1.count_nonzero(None).int64_value(&[])),
        "L1 zeroes some weights"
    );

    let ours = scratch.json("a/eval.json");
    let theirs = python("clicks.py", &[&scratch.path(""), &scratch.path("a")]);
    for key in ["loss", "auc", "accuracy", "map", "map_with_leak"] {
        assert!(
            (ours[key].as_f64().unwrap() - theirs[key].as_f64().unwrap()).abs() < 1e-6,
            "{key}: {ours} and {}",
            theirs[key]
        );
    }
    for (processes, flags, rows) in [(2, "-w 2 --eval_batch_size 13", 203), (1, "--eval_steps 2", 64)] {
        launch(&scratch, processes, &format!("--predict --eval_data_pattern part* --model_dir a {flags}"))
            .succeeded();
        let scores = fs::read_to_string(scratch.path("a/scores.txt")).unwrap();
        let mut pairs = scores.lines().zip(theirs["scores"].as_array().unwrap());
        assert!(
            scores.lines().count() == rows
                && pairs
                    .all(|(ours, theirs)| (ours.parse::<f64>().unwrap() - theirs.as_f64().unwrap()).abs()
                        < 1e-6)
        );
    }
}

#[test]
fn a_mistake_costs_neither_half_of_the_model_nor_the_predictions() {
    let scratch = with_clicks();
    let run = |flags: &str| launch(&scratch, 1, &format!("--train clicks.csv --model_dir run {flags}"));
    run("").succeeded();
    run("--predict --eval clicks.csv").succeeded();
    let saved = || {
        ["model.safetensors", "scores.txt", "predictions/part-000000.parquet"]
            .map(|name| scratch.bytes(&format!("run/{name}")))
    };
    let before = saved();
    run("--model_type wide --num_epochs 3")
        .failed(2, &["cannot resume", "\"deep.hidden.0.bias\" is not part of the model"]);
    run("--model_type wide --predict --eval clicks.csv")
        .failed(2, &["is not part of the model", "trained with"]);
    run("--predict --eval typo").failed(2, &["typo"]);
    assert!(saved() == before);
    scratch.write("features.toml", FEATURES.replace("\"numeric\"", "\"numeric\", log2 = 1"));
    assert_says(
        run("--evaluate --eval clicks.csv").succeeded().stderr,
        &["warning: the feature file's checksum was"],
    );
}

#[test]
fn nvidias_command_lines_keep_their_meaning() {
    let scratch = with_clicks();
    let data = "--train_data_pattern part* --eval_data_pattern part* --prebatch_size 16 --model_dir run --results_dir results";
    let ignored = "--hvd --xla --training_set_size 9 --transformed_metadata_path x --parser_num_threads 3 --log_device_placement --submission";
    let flags = "--global_batch_size 50 --num_epochs 1 --eval_epoch_interval 0.4 --eval_batch_size 21 --eval_steps 3 --shuffle_percentage 0.5";
    let ended = launch(
        &scratch,
        1,
        &format!("{data} {ignored} {flags} --model_type deep --deep_hidden_units 7 --deep_hidden_units 4 3 2 --print_display_ids"),
    )
    .succeeded();
    assert_eq!(ended.stderr.matches(" has no effect: ").count(), 7);
    assert_says(&ended.stderr, &["only the first 63 held-out rows, and leaves out 140"]);
    assert_says(&ended.stdout, &["display_id: [0 0 0 0 0 0 0 1 1 1 1 1 1 1 2 2 2 2 2 2 2]"]);
    let evaluations = scratch.lines("run/evaluations.jsonl");
    assert_eq!(
        json!(
            evaluations
                .iter()
                .map(|line| [&line["steps"], &line["rows"], &line["unscored_rows"]])
                .collect::<Vec<_>>()
        ),
        json!([[2, 63, 140], [4, 63, 140]])
    );
    assert_eq!(scratch.json("run/run.json")["settings"]["shuffle_buffer"], 25);
    let names: Vec<_> = Tensor::read_safetensors(scratch.path("run/model.safetensors"))
        .unwrap()
        .into_iter()
        .map(|(name, _)| name)
        .collect();
    assert!(
        names.iter().all(|name| name.starts_with("deep."))
            && names.contains(&"deep.hidden.2.bias".to_owned())
    );

    let lines = log(&scratch, "results/log.json");
    let arguments = scratch.json("results/args.json");
    assert_eq!((&lines[0]["step"], &lines[0]["data"]), (&json!("PARAMETER"), &arguments));
    assert_eq!(
        [&arguments["global_batch_size"], &arguments["deep_learning_rate"], &arguments["hvd"]],
        [&json!(50), &json!(0.3), &json!(true)]
    );
    assert_eq!(
        lines[1].as_object().unwrap().keys().collect::<Vec<_>>(),
        ["timestamp", "datetime", "elapsedtime", "type", "step", "data"]
    );
    assert_eq!(
        (&lines[1]["step"], &lines[1]["data"]["map"]),
        (&json!([]), &scratch.json("run/eval.json")["map"])
    );
    launch(
        &scratch,
        1,
        &format!("{data} --evaluate --model_type deep --deep_hidden_units 4 3 2 --log_filename other"),
    )
    .succeeded();
    let whole = scratch.json("run/eval.json");
    assert_eq!(
        (&whole["rows"], &log(&scratch, "results/other")[1]["data"]["map_with_leak_infer"]),
        (&json!(203), &whole["map_with_leak"])
    );

    let model = scratch.bytes("run/model.safetensors");
    for (flags, key) in
        [("--model_type wide", "train_throughput"), ("--predict --eval_batch_size 8", "infer_throughput")]
    {
        launch(
            &scratch,
            1,
            &format!("{data} {flags} --benchmark --benchmark_warmup_steps 8 --benchmark_steps 11 -w 2"),
        )
        .succeeded();
        let lines = log(&scratch, "results/log.json");
        assert_eq!(
            json!(lines[1..].iter().map(|line| &line["step"]).collect::<Vec<_>>()),
            json!([[0, 8], [0, 9], [0, 10], []])
        );
        let mean =
            lines[1..4].iter().map(|line| line["data"]["samplesps"].as_f64().unwrap()).sum::<f64>() / 3.0;
        assert_eq!(lines[4]["data"][key], mean);
    }
    assert!(scratch.bytes("run/model.safetensors") == model);
}

#[test]
fn a_wrong_feature_file_or_label_is_named() {
    let scratch = with_clicks();
    for (from, to, parts) in [
        ("num_epochs", "epochs", ["features.toml\", line 6", "unknown field `epochs`"]),
        ("views =", "clicks =", ["clicks.parquet", "no column \"clicks\""]),
        ("buckets = 3 ", "buckets = 2 ", ["clicks.parquet", "takes 0 to 1"]),
        (
            "\"label\" }",
            "\"display_id\", positive = [\"1\"], negative = [\"0\"] }",
            ["clicks.parquet", "\"display_id\" is \""],
        ),
    ] {
        scratch.write("features.toml", FEATURES.replace(from, to));
        launch(&scratch, 1, "--train clicks.parquet").failed(2, &parts);
    }
}

#[test]
#[ignore = "takes a minute"]
fn on_generated_clicks_map_comes_close_to_the_planted_truths() {
    let scratch = Scratch::new();
    let ended = scratch.run(WIDE_AND_DEEP, 1, "-w 2 --results_dir results").succeeded();
    let last = ended.stderr.lines().rfind(|line| line.contains("evaluation")).unwrap();
    println!("{last}");
    let planted: f64 = last.rsplit(' ').next().unwrap().parse().unwrap();
    // A random order has 0.5.
    assert!(
        planted > 0.7
            && log(&scratch, "results/log.json")[1]["data"]["map"].as_f64().unwrap() > planted - 0.015
    );
    assert_says(ended.stderr, &["the data is generated"]);
}
