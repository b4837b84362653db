//! `epochflow import` and `finetune` on tiny models, against transformers.

use std::fs;
use std::path::Path;
use std::process::Command;

use epochflow::metrics::Accuracy;
use epochflow::nn::Pretrained;
use epochflow::prelude::*;

use crate::processes::{CHECKOUT, Ended, FINETUNE, Running, Scratch, hugging_face, wait_until};
use crate::saved_models;
use crate::support::*;

pub const STARTER: &str = concat!(env!("PROGRAMS"), "/examples/starter_hugging_face");
const TEXTS: &str = "--train train.jsonl --eval test.jsonl";
const IMAGES: &str = "--train train --eval test";
const TRAINING: &str = "--batch-size 8 --lr 0.01 --micro-batches 4";

/// Runs a copy of the two programs, as `make install` leaves them, with no Python on the path but the checkout's.
pub fn import(scratch: &Scratch, arguments: &str) -> Ended {
    let built = Path::new(concat!(env!("PROGRAMS"), "/epochflow"));
    fs::create_dir_all(scratch.path("bin")).unwrap();
    for name in
        ["epochflow", "epochflow-tools"].into_iter().filter(|name| !scratch.path("bin").join(name).exists())
    {
        // A file that this process has just written could be busy in a child that another test forks.
        Running::start(Command::new("cp").arg(built.with_file_name(name)).arg(scratch.path("bin")))
            .wait()
            .succeeded();
    }
    let mut command = Command::new(scratch.path("bin/epochflow"));
    command.current_dir(scratch.path("")).env("PATH", Path::new(CHECKOUT).join(".venv/bin"));
    Running::start(command.arg("import").args(arguments.split_whitespace())).wait()
}

pub fn finetune(scratch: &Scratch, arguments: &str) -> Ended {
    scratch.run(FINETUNE, 1, arguments)
}

/// Each of `runs` is `RUN:TASK:DATA`. Its result must load in its own library, and score there as it did here.
pub fn check_scores(scratch: &Scratch, runs: &[&str], tolerance: f64) {
    for (run, theirs) in hugging_face("score", &scratch.path(""), runs).as_object().unwrap() {
        let ours = scratch.json(&format!("{run}/eval.json"));
        let [loss, expected] = [&ours, theirs].map(|scores| scores["loss"].as_f64().unwrap());
        println!("{run}: a loss of {loss} here, and {expected} there");
        assert!((loss - expected).abs() < tolerance, "{run}: {ours} against {theirs}");
        match ours["perplexity"].as_f64() {
            Some(perplexity) => assert!((perplexity.ln() - loss).abs() < 1e-6),
            None => assert_eq!(ours["accuracy"], theirs["accuracy"], "{run}"),
        }
    }
}

/// Trains into the folder `{model}-run`, and again on other workers and through a kill.
fn check_same(scratch: &Scratch, model: &str, data: &str) {
    let arguments = |out: &str| format!("--model {model} {data} {TRAINING} --epochs 4 --out {model}-{out}");
    let first = finetune(scratch, &arguments("run")).succeeded();
    assert!(!first.stderr.contains("warning"), "{first:?}");
    finetune(scratch, &(arguments("threads") + " -w 3")).succeeded();
    scratch.run(FINETUNE, 2, &arguments("processes")).succeeded();
    let running = scratch.launch(FINETUNE, &(arguments("killed") + " -w 2 --checkpoint-every 1"));
    let logged =
        || fs::read_to_string(scratch.path(&format!("{model}-killed/steps.jsonl"))).unwrap_or_default();
    // Checkpoints are written in the background, so the log may be ahead of the first.
    let saved = scratch.path(&format!("{model}-killed/checkpoints/step-*[0-9]"));
    wait_until(|| {
        logged().lines().count() >= 4 && glob::glob(saved.to_str().unwrap()).unwrap().next().is_some()
    });
    drop(running);
    let resumed = finetune(scratch, &(arguments("killed") + " -w 3 --resume")).succeeded();
    assert_says(resumed.stderr, &["resuming"]);
    let saved = |out: &str| scratch.bytes(&format!("{model}-{out}/pretrained/model.safetensors"));
    assert!(["threads", "processes", "killed"].iter().all(|out| saved(out) == saved("run")), "{model}");
    let losses: Vec<_> = scratch
        .lines(&format!("{model}-run/epochs.jsonl"))
        .iter()
        .map(|line| line["loss"].as_f64().unwrap())
        .collect();
    assert!(losses[3] < losses[0], "{model}: {losses:?}");
}

/// Returns the names of the tensors in a run's result that differ from the imported ones.
fn changed(scratch: &Scratch, model: &str, run: &str) -> Vec<String> {
    let read = |folder: &str| {
        let tensors = Tensor::read_safetensors(scratch.path(folder).join("model.safetensors")).unwrap();
        std::collections::BTreeMap::from_iter(tensors)
    };
    let before = read(model);
    let after = read(&format!("{run}/pretrained"));
    assert!(before.keys().eq(after.keys()));
    after.into_iter().filter(|(name, tensor)| *tensor != before[name]).map(|(name, _)| name).collect()
}

#[test]
fn bert_and_bart_classify_texts_pairs_and_words() {
    let scratch = Scratch::new();
    hugging_face("prepare", &scratch.path(""), &["bert", "tagger", "bart"]);
    let imported =
        import(&scratch, "bert-source --task text-classification --labels 3 --out bert").succeeded();
    assert_says(imported.stderr, &["these weights are new", "classifier.weight"]);
    check_same(&scratch, "bert", TEXTS);
    let labels = scratch.json("bert-run/pretrained/config.json")["id2label"].clone();
    assert_eq!(labels, serde_json::json!({"0": "food", "1": "travel", "2": "weather"}));

    let pairs =
        finetune(&scratch, &format!("--model bert {TEXTS} {TRAINING} --input text other --out pairs"))
            .succeeded();
    assert_says(pairs.stderr, &["train.jsonl", "the limit is 40", "truncated"]);
    finetune(&scratch, &format!("--model tagger {TEXTS} {TRAINING} -w 2 --out tags")).succeeded();
    finetune(&scratch, &format!("--model bert {TEXTS} {TRAINING} --lora 2 --lora-targets query --out lora"))
        .succeeded();
    let query = |layer| format!("bert.encoder.layer.{layer}.attention.self.query.weight");
    assert_eq!(
        changed(&scratch, "bert", "lora"),
        [&query(0), &query(1), "classifier.bias", "classifier.weight"]
    );
    // BART's graph needs two rows, and each of these micro-batches has one. Some adapted layers end with a GELU.
    finetune(
        &scratch,
        &format!(
            "--model bart {TEXTS} --batch-size 4 --micro-batches 4 --lora 2 --lr 0.01 -w 2 --out bart-run"
        ),
    )
    .succeeded();
    finetune(
        &scratch,
        &format!("--model bert {TEXTS} --steps 4 --lr 0.5 --warmup-ratio 0 --weight-decay 0 --out plain"),
    )
    .succeeded();
    assert_eq!(scratch.lines("plain/steps.jsonl")[0]["lr"], 0.5);
    // No token has the second type, so only a decay would move that row.
    let second_type = |folder: &str| {
        let tensors = Tensor::read_safetensors(scratch.path(folder).join("model.safetensors")).unwrap();
        tensors.into_iter().find(|(name, _)| name.contains("token_type_embeddings")).unwrap().1.get(1)
    };
    assert!(second_type("plain") == second_type("bert") && second_type("bert-run") != second_type("bert"));
    check_starter(&scratch);
    let runs = [
        "starter:text-classification:test.jsonl",
        "bart-run:text-classification:test.jsonl",
        "bert-run:text-classification:test.jsonl",
        "pairs:pairs:test.jsonl",
        "tags:token-classification:test.jsonl",
        "lora:text-classification:test.jsonl",
    ];
    check_scores(&scratch, &runs, 1e-5);
    check_predictions(&scratch);
    check_labels(&scratch);
    check_refusals(&scratch);
    check_long_held_out_rows(&scratch);
    saved_models::check_trained_heads(&scratch);
    saved_models::check_adapters(&scratch);
    saved_models::check_changed_imports(&scratch);
}

/// The starter is a user's own pipeline around `Pretrained`, with an operator that has state.
fn check_starter(scratch: &Scratch) {
    let starter = |processes, arguments: &str| {
        scratch.run(STARTER, processes, &format!("--model bert --train mine/data {arguments}"))
    };
    scratch.tool("new mine --template hugging-face").succeeded();
    starter(2, "--deduplicate --test test.jsonl --labels weather food travel --out starter").succeeded();
    let labels = scratch.json("starter/pretrained/config.json")["id2label"].clone();
    assert_eq!(labels, serde_json::json!({"0": "weather", "1": "food", "2": "travel"}));
    assert!(
        scratch.lines("starter/epochs.jsonl").iter().all(|line| line["audit"]["dropped"].as_u64() > Some(0))
    );

    // Without --labels, it takes those of the run, or those of the configuration beside the merged weights.
    for (model, out) in [("", "starter"), ("--init-weights starter/pretrained", "merged")] {
        starter(2, &format!("--predict --eval test.jsonl {model} --out {out}")).succeeded();
        let predicted =
            epochflow::Source::files([scratch.path(out).join("predictions")]).columns(["prediction"]);
        let pairs = rows_of(predicted).unwrap().into_iter().zip(scratch.lines("test.jsonl"));
        let right = pairs.filter(|(found, row)| row["label"] == found[..]).count();
        assert_eq!(right as f64 / 13.0, scratch.json("starter/eval.json")["accuracy"]);
    }

    let saved = scratch.bytes("starter/pretrained/config.json");
    for task in ["--resume", "--evaluate --eval test.jsonl"] {
        let reordered =
            starter(1, &format!("--deduplicate --labels food travel weather {task} --out starter"));
        assert_eq!(reordered.status, Some(2));
        assert_says(reordered.stderr, &[r#"the labels ["weather","food","travel"]"#]);
    }
    assert_eq!(scratch.bytes("starter/pretrained/config.json"), saved);
    for weights in ["starter", "starter/pretrained"] {
        let restarted =
            starter(1, &format!("--labels food travel weather --init-weights {weights} --steps 1"));
        assert_says(
            restarted.succeeded().stderr,
            &[r#"has a head with the labels ["weather","food","travel"]"#],
        );
    }

    // Stars are names and not class numbers, so they train as words in the same order do.
    let [stars, words] = [["3", "1", "2"], ["a", "b", "c"]].map(|labels| {
        let rows = (0..40).map(|row| format!("soup {row},{}\n", labels[row % 3]));
        scratch.write("rated.csv", format!("text,label\n{}", rows.collect::<String>()));
        let arguments =
            format!("--model bert --train rated.csv --labels {} --out {}", labels.join(","), labels[0]);
        scratch.run(STARTER, 1, &arguments).succeeded();
        scratch.bytes(&format!("{}/pretrained/model.safetensors", labels[0]))
    });
    assert!(stars == words);

    assert_says(starter(1, "--steps 1").succeeded().stderr, &["will not be saved; give --out"]);
    starter(1, "--labels a b").failed(2, &["has 3 classes, and got 2 names"]);
    starter(1, "--labels a b a").failed(2, &["\"a\" twice"]);
    let unknown = starter(1, "--labels food travel sport");
    assert_eq!(unknown.status, Some(2));
    assert_says(unknown.stderr, &["topics.jsonl", "\"weather\" is none of the model's"]);
}

fn check_predictions(scratch: &Scratch) {
    let predicted = |arguments: &str| {
        finetune(scratch, &format!("{arguments} --eval test.jsonl --predict -w 2")).succeeded();
        let out = arguments.rsplit(' ').next().unwrap();
        rows_of(epochflow::Source::files([scratch.path(out).join("predictions")]).columns(["prediction"]))
            .unwrap()
    };
    let rows = scratch.lines("test.jsonl");
    let right = predicted("--model bert --out bert-run")
        .iter()
        .zip(&rows)
        .filter(|(found, row)| row["label"] == found[..])
        .count();
    assert_eq!(right as f64 / 13.0, scratch.json("bert-run/eval.json")["accuracy"]);
    for (tags, row) in predicted("--model tagger --out tags").iter().zip(&rows) {
        assert_eq!(tags.split(',').count(), row["tokens"].as_array().unwrap().len());
    }
}

fn check_labels(scratch: &Scratch) {
    let classes = |arguments: &str, out: &str| {
        let ended = finetune(scratch, &format!("{arguments} --epochs 1 --out {out}")).succeeded();
        let config = scratch.json(&format!("{out}/pretrained/config.json"));
        (
            config["id2label"]
                .as_object()
                .unwrap()
                .values()
                .map(|name| name.as_str().unwrap())
                .collect::<Vec<_>>()
                .join(" "),
            ended.stderr,
        )
    };
    // A trained head keeps its classes, also when it is evaluated later, and says so if it cannot.
    scratch.write("two.csv", "text,label\nrain,weather\ntrain,travel\n");
    for (start, out) in [("bert-run/pretrained", "two"), ("bert-run", "two-run")] {
        let (names, said) =
            classes(&format!("--model bert --init-weights {start} --train two.csv --eval two.csv"), out);
        assert!(names == "food travel weather" && said.contains("only 2 of the head's 3"), "{said}");
    }
    let trained = scratch.json("two/eval.json");
    finetune(scratch, "--model bert --eval two.csv --evaluate --out two").succeeded();
    assert_eq!(scratch.json("two/eval.json"), trained);
    scratch.write("other.csv", "text,label\nrain,Weather\ntrain,travel\n");
    assert_says(
        classes("--model bert --init-weights bert-run/pretrained --train other.csv", "other").1,
        &["now stand for"],
    );

    scratch.write("rare.csv", format!("text,label\na,7.0\nb,8.0\n{}", "c,9.0\n".repeat(20)));
    assert_eq!(classes("--model bert --train rare.csv --validation-split 0.8", "rare").0, "7 8 9");
    scratch.write("ignored.jsonl", r#"{"tokens": ["a", "b", "c"], "ner_tags": [0, -100, 3]}"#);
    assert_eq!(
        classes("--model tagger --train ignored.jsonl --eval ignored.jsonl", "ignored").0,
        "LABEL_0 LABEL_1 LABEL_2 LABEL_3"
    );

    scratch.write("project/pretrained/mine", "");
    finetune(scratch, "--model bert --train train.jsonl --out project")
        .failed(2, &["pretrained\" is in the way"]);
    assert!(
        scratch.path("project/pretrained/mine").exists() && !scratch.path("project/steps.jsonl").exists()
    );
}

fn check_long_held_out_rows(scratch: &Scratch) {
    for name in ["near.csv", "far.csv"] {
        scratch.write(name, format!("text,label\n{name},food\n{},food\n", "rain ".repeat(50)));
    }
    let arguments =
        "--model bert --train train.jsonl --eval near.csv --test far.csv --epochs 1 --too-long drop";
    let said = finetune(scratch, arguments).succeeded().stderr;
    for name in ["near.csv", "far.csv"] {
        assert!(said.lines().any(|line| line.contains(name) && line.ends_with("are left out")), "{said}");
    }
}

fn check_refusals(scratch: &Scratch) {
    scratch.write("unseen.csv", "text,label\nrain,weather\ngoal,sport\n");
    scratch.write("uneven.jsonl", r#"{"tokens": ["a", "b"], "ner_tags": ["O"]}"#);
    for (arguments, parts) in [
        (
            "--model bert --train train.jsonl --eval unseen.csv --epochs 1",
            &["unseen.csv", "no class for the label \"sport\"", "weather"][..],
        ),
        ("--model bert --train train.jsonl --label text", &["labels, such as", "the model 3", "--labels"]),
        ("--model bert --train train.jsonl --max-length 41", &["at most 40 tokens"]),
        (
            "--model bert --train train.jsonl --max-length 5 --too-long error",
            &["train.jsonl", "the limit is 5"],
        ),
        (
            "--model bert --train train.jsonl --lora 2 --lora-targets query q_proj",
            &["\"q_proj\"", "attention.self.query"],
        ),
        ("--model bert", &["give --train"]),
        ("--model bert-source --train train.jsonl", &["epochflow import"]),
        ("--model tagger --train uneven.jsonl", &["uneven.jsonl", "number 2 and 1"]),
        ("--model tagger --train train.jsonl --input text --label label", &["\"text\" holds no lists"]),
    ] {
        let ended = finetune(scratch, arguments);
        assert!(ended.status == Some(2) && !ended.stderr.contains("epoch 1/"), "{ended:?}");
        assert_says(ended.stderr, parts);
    }
}

#[test]
fn gpt2_and_llama_learn_the_next_token() {
    let scratch = Scratch::new();
    hugging_face("prepare", &scratch.path(""), &["gpt2", "llama"]);
    check_same(&scratch, "gpt2", TEXTS);
    check_same(&scratch, "llama", TEXTS);
    finetune(&scratch, &format!("--model gpt2 {TEXTS} {TRAINING} --lora 2 --out lora")).succeeded();
    // Each of the two blocks has four `Conv1D` layers, and the output layer is tied to the embedding.
    assert_eq!(changed(&scratch, "gpt2", "lora").len(), 8);
    for (flags, out) in [
        ("--input other text", "completion"),
        ("--input other text --no-packing --too-long error", "completion-alone"),
        ("--no-packing", "alone"),
    ] {
        finetune(&scratch, &format!("--model llama {TEXTS} {TRAINING} {flags} --out {out}")).succeeded();
    }
    // A completion that is cut gets no end token, whether it is packed or not.
    let [packed, alone] = ["", "--no-packing"].map(|packing| {
        let flags = "--input other text --max-length 8 --eval test.jsonl --evaluate --out completion";
        let trained = scratch.bytes("completion/eval.json");
        assert_says(
            finetune(&scratch, &format!("--model llama {flags} {packing}")).succeeded().stderr,
            &["truncated"],
        );
        let loss = scratch.json("completion/eval.json")["loss"].as_f64().unwrap();
        scratch.write("completion/eval.json", trained);
        loss
    });
    assert!((packed - alone).abs() < 1e-5, "{packed} and {alone}");
    // Several texts share a sequence, and transformers scores each by itself.
    assert!(
        ["gpt2-run", "llama-run"]
            .iter()
            .all(|run| scratch.json(&format!("{run}/eval.json"))["rows"].as_u64() < Some(13))
    );
    let runs = [
        "gpt2-run:causal-lm:test.jsonl",
        "llama-run:causal-lm:test.jsonl",
        "lora:causal-lm:test.jsonl",
        "alone:causal-lm:test.jsonl",
        "completion:completion:test.jsonl",
        "completion-alone:completion:test.jsonl",
    ];
    check_scores(&scratch, &runs, 1e-5);
    finetune(&scratch, "--model gpt2 --eval test.jsonl --predict -w 2 --out gpt2-run").succeeded();
    let predicted = epochflow::Source::files([scratch.path("gpt2-run/predictions")]).load().unwrap();
    let [sum, tokens] = ["log_likelihood", "tokens"]
        .map(|name| predicted.floats(name, 1).unwrap().sum(None).double_value(&[]));
    let scores = scratch.json("gpt2-run/eval.json");
    assert_eq!((predicted.len(), tokens), (13, scores["tokens"].as_f64().unwrap()));
    assert!((sum / tokens + scores["loss"].as_f64().unwrap()).abs() < 1e-5);
}

/// A user's own pipeline names the classes in another order than the folders have.
fn check_folder_names(scratch: &Scratch) {
    let trainer = |labels: [&str; 3]| {
        let pretrained = Pretrained::load(scratch.path("vit")).unwrap().with_labels(labels).unwrap();
        let images =
            Pipeline::read(scratch.path("train")).decode_images("image", pretrained.pixels().unwrap());
        let model = move |vars: &Vars| {
            let model = pretrained.model(vars)?;
            let accuracy = vars.metric("accuracy", Accuracy);
            Ok(move |batch: &MicroBatch| {
                let logits = model.image_logits(&batch.tensor("image")?, batch)?;
                let classes = model.classes(batch, "label")?;
                accuracy.update(&logits, &classes, batch)?;
                Loss::cross_entropy(&logits, &classes)
            })
        };
        images.batch(8).train(model, Adam::new(0.01)).epochs(4).eval_on(scratch.path("test"))
    };
    let labels = ["weather", "food", "travel"];
    run(trainer(labels).out(scratch.path("own")), 1).unwrap();
    assert_says(run(trainer(["a", "b", "c"]), 1).unwrap_err(), &["none of the model's", "with_labels"]);
    let differing = run_over_tcp(2, 1, |process| trainer([labels, ["food", "travel", "weather"]][process]));
    differing.into_iter().for_each(|ended| assert_says(ended.unwrap_err(), &["the model's labels"]));
}

#[test]
fn vit_and_resnet_classify_folders_of_images() {
    let scratch = Scratch::new();
    hugging_face("prepare", &scratch.path(""), &["vit", "resnet"]);
    check_same(&scratch, "vit", IMAGES);
    check_same(&scratch, "resnet", IMAGES);
    check_folder_names(&scratch);
    saved_models::check_class_folders(&scratch);
    scratch.write("table.csv", "image,label\nx,0\n");
    finetune(&scratch, "--model vit --train train --eval table.csv").failed(2, &["one has class folders"]);
    // Pillow rounds a scaled image between its two passes, so some pixels differ by a level.
    check_scores(
        &scratch,
        &[
            "own:image-classification:test",
            "vit-run:image-classification:test",
            "resnet-run:image-classification:test",
        ],
        2e-3,
    );
}

#[test]
fn a_failed_import_says_what_to_do_and_leaves_nothing() {
    let scratch = Scratch::new();
    let bare =
        Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(scratch.path("bare")).status();
    assert!(bare.unwrap().success());
    scratch.write("taken/notes.txt", "");
    scratch.write("empty/config.json", r#"{"model_type": "bert"}"#);
    for (arguments, parts) in [
        (
            "x --out new --python bare/bin/python",
            &["lacks torch and transformers", "pip install torch==2.11.0 transformers"][..],
        ),
        ("x --out new --python none", &["\"none\" does not run as Python"]),
        ("x --out taken", &["\"taken\" is in the way"]),
        ("x --out new --labels 3", &["leave out --labels"]),
        ("empty --out new", &["cannot load the model", "model.safetensors", "nothing was written"]),
    ] {
        let ended = import(&scratch, &format!("{arguments} --task causal-lm"));
        assert_eq!(ended.status, Some(2));
        assert_says(ended.stderr, parts);
    }
    assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 4);
}
