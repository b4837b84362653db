//! Runs that start from, resume or evaluate a fine-tuned model. `finetune.rs` calls these with the runs that it has made.

use std::fs;

use serde_json::{Value, json};

use crate::finetune::{STARTER, finetune};
use crate::processes::{FINETUNE, Scratch};
use crate::support::*;

/// Returns the scores of a saved model, and leaves its run as it is.
fn evaluated(scratch: &Scratch, arguments: &str) -> Value {
    let said = finetune(scratch, &format!("{arguments} --evaluate --out evaluated")).succeeded().stderr;
    assert!(!said.contains("head"), "{said}");
    let scores = scratch.json("evaluated/eval.json");
    fs::remove_dir_all(scratch.path("evaluated")).unwrap();
    scores
}

#[track_caller]
fn assert_same_scores(found: &Value, expected: &Value) {
    let [loss, expected_loss] = [found, expected].map(|scores| scores["loss"].as_f64().unwrap());
    assert!(
        (loss - expected_loss).abs() < 1e-6 && found["accuracy"] == expected["accuracy"],
        "{found} against {expected}"
    );
}

/// The run `two` has trained on two of its head's three classes, so sorting its labels would give others.
pub fn check_trained_heads(scratch: &Scratch) {
    let checkpoint = "two/checkpoints/step-000000000001";
    for weights in [checkpoint, &format!("{checkpoint}/weights.safetensors"), "two", "two/pretrained"] {
        let scores = evaluated(scratch, &format!("--model bert --init-weights {weights} --eval two.csv"));
        assert_same_scores(&scores, &scratch.json("two/eval.json"));
    }
    finetune(scratch, "--model bert --init-weights two/pretrained --eval two.csv --predict --out predicted")
        .succeeded();
    assert_eq!(rows_of(scratch.path("predicted/predictions")).unwrap().len(), 2);
    scratch.write("numbers.csv", "text,label\nrain,2\ntrain,1\n");
    assert_eq!(evaluated(scratch, "--model bert --init-weights bert --eval numbers.csv")["rows"], 2);
    let by_number = evaluated(scratch, "--model bert --init-weights two --eval numbers.csv");
    assert_same_scores(&by_number, &scratch.json("two/eval.json"));
    let unnamed = finetune(scratch, "--model bert --init-weights bert --eval two.csv --evaluate");
    assert_eq!(unnamed.status, Some(2));
    assert_says(unnamed.stderr, &["two.csv", "\"travel\""]);

    // Only process 0 has the file, and the resume has none.
    let job = "--model bert --train two.csv --epochs 2";
    let hosts = scratch.hosts(2);
    let first =
        scratch.launch(FINETUNE, &format!("{job} {hosts} -p 0 --init-weights two --max-steps 1 --out again"));
    scratch.launch(FINETUNE, &format!("{job} {hosts} -p 1 --max-steps 1")).wait().succeeded();
    first.wait().succeeded();
    finetune(scratch, &format!("{job} --resume --out again")).succeeded();
    let labels = |run: &str| scratch.json(&format!("{run}/pretrained/config.json"))["id2label"].clone();
    assert_eq!(labels("again"), json!({"0": "food", "1": "travel", "2": "weather"}));

    finetune(
        scratch,
        "--model bert --init-weights two --train numbers.csv --eval two.csv --steps 0 --out numbered",
    )
    .succeeded();
    assert_same_scores(&scratch.json("numbered/eval.json"), &scratch.json("two/eval.json"));
    let all = finetune(scratch, "--model bert --init-weights two --train train.jsonl --steps 1 --out all")
        .succeeded();
    assert!(!all.stderr.contains("warning"), "{all:?}");
    let new_head = "--init-weights two --new-weights classifier.* --train rare.csv --steps 1 --out new-head";
    finetune(scratch, &format!("--model bert {new_head}")).succeeded();
    assert_eq!(labels("new-head"), json!({"0": "7", "1": "8", "2": "9"}));

    // The head stays when other weights are new, and fresh adapters change nothing.
    for (flags, out) in [("--lora 2", "adapted"), ("--lora 2 --new-weights *lora*", "named")] {
        finetune(
            scratch,
            &format!(
                "--model bert --init-weights two --train two.csv --eval two.csv --steps 0 {flags} --out {out}"
            ),
        )
        .succeeded();
        assert_eq!(labels(out), labels("two"));
        assert_same_scores(&scratch.json(&format!("{out}/eval.json")), &scratch.json("two/eval.json"));
    }
    // A head whose names are numbers takes no class numbers.
    let renamed =
        finetune(scratch, "--model bert --init-weights new-head --train numbers.csv --steps 1 --out renamed");
    assert_says(renamed.succeeded().stderr, &["now stand for"]);
    assert_eq!(labels("renamed"), json!({"0": "1", "1": "2", "2": "LABEL_2"}));
}

/// The run `lora` has adapters of rank 2 on the queries.
pub fn check_adapters(scratch: &Scratch) {
    let same = "--lora 2 --lora-targets query";
    for (flags, parts) in [
        (format!("{same} --lora-alpha 16"), ["alpha / rank is [2.0]", "the model's have [8.0]"]),
        (format!("{same} --lora-alpha 16 --rename-weights classifier=classifier"), ["alpha / rank", "[8.0]"]),
        (format!("{same} --lora-alpha 16 --new-weights *lora_A*"), ["alpha / rank", "[8.0]"]),
        (String::new(), ["the model lacks", "start from the merged weights"]),
    ] {
        finetune(
            scratch,
            &format!("--model bert --init-weights lora --train train.jsonl --steps 0 --out exported {flags}"),
        )
        .failed(2, &parts);
    }
    finetune(
        scratch,
        &format!("--model bert {same} --lora-alpha 16 --eval test.jsonl --evaluate --out lora"),
    )
    .failed(2, &["alpha / rank"]);
    let replaced = format!("{same} --lora-alpha 16 --new-weights *lora* --train train.jsonl --steps 0");
    finetune(scratch, &format!("--model bert --init-weights lora {replaced}")).succeeded();
    for weights in [format!("lora {same}"), "lora/pretrained".to_owned()] {
        let scores = evaluated(scratch, &format!("--model bert --eval test.jsonl --init-weights {weights}"));
        assert_same_scores(&scores, &scratch.json("lora/eval.json"));
    }
}

/// The held-out images lack the first class, so their folders' numbers are not the model's.
pub fn check_class_folders(scratch: &Scratch) {
    let [own, exported] = ["vit-run", "vit-run/pretrained"].map(|weights| {
        evaluated(
            scratch,
            &format!("--model vit --init-weights {weights} --eval test/travel/* test/weather/*"),
        )
    });
    assert_same_scores(&exported, &own);
    let all = evaluated(scratch, "--model vit --init-weights vit-run/pretrained --eval test");
    assert_same_scores(&all, &scratch.json("vit-run/eval.json"));
    let fewer =
        "--init-weights vit-run/pretrained --train train/travel/* train/weather/* --eval test --steps 0";
    finetune(scratch, &format!("--model vit {fewer} --out fewer")).succeeded();
    assert_same_scores(&scratch.json("fewer/eval.json"), &all);
    let one =
        finetune(scratch, "--model vit --init-weights vit-run/pretrained --eval test/weather --evaluate");
    assert!(!one.succeeded().stderr.contains("warning"));
    let unnamed = finetune(scratch, "--model vit --init-weights vit --eval test --evaluate");
    assert_says(unnamed.stderr, &["no class for the label \"food\""]);
}

/// The starter records nothing of its model or its tokenizer, so the run must.
pub fn check_changed_imports(scratch: &Scratch) {
    let starter = |task: &str| {
        let same = "--model bert --train mine/data --deduplicate --labels weather food travel --out starter";
        scratch.run(STARTER, 1, &format!("{same} {task}"))
    };
    let tasks = ["--evaluate --eval test.jsonl", "--resume"];
    let mut tokenizer = scratch.json("bert/tokenizer.json");
    tokenizer["normalizer"] = json!({"type": "Lowercase"});
    scratch.write("bert/tokenizer.json", tokenizer.to_string());
    for task in tasks {
        assert_says(starter(task).succeeded().stderr, &["warning: the tokenizer was the file with the hash"]);
    }

    let mut settings = scratch.json("bert/epochflow.json");
    settings["weights"] = "another".into();
    scratch.write("bert/epochflow.json", settings.to_string());
    for task in tasks {
        let refused = starter(task);
        assert_eq!(refused.status, Some(2));
        assert_says(refused.stderr, &["fine-tuned from another imported model"]);
    }
    let restarted =
        finetune(scratch, "--model bert --init-weights starter --eval test.jsonl --evaluate").succeeded();
    assert_says(restarted.stderr, &["was fine-tuned from another imported model"]);
}
