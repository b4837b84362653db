//! The `gpt` program, in real processes and against PyTorch.

use std::fs;

use epochflow::Rng;
use serde_json::Value;

use crate::documents::word_tokenizer;
use crate::processes::{Ended, GPT, Scratch, python, wait_until};
use crate::support::*;

const TINY: &str = "--layers 2 --width 32 --context 16";

pub fn gpt(scratch: &Scratch, arguments: &str) -> Ended {
    scratch.run(GPT, 1, arguments)
}

/// Lines of the words that `word_tokenizer` knows.
fn text(seed: u64, lines: u64) -> String {
    let mut rng = Rng::keyed(&[seed]);
    (0..lines)
        .map(|_| (0..rng.below(12)).map(|_| format!("w{} ", 1 + rng.below(20))).collect::<String>() + "\n")
        .collect()
}

/// The folder must have train.txt and val.txt.
pub fn check_first_losses(scratch: &Scratch) {
    gpt(scratch, "--train train.txt --max-steps 0 --out start").succeeded();
    gpt(scratch, "--train train.txt --eval val.txt --steps 8 --log-samples -w 2 --out run").succeeded();
    let theirs = python("pytorch_language.py", &["first_losses".as_ref(), &scratch.path("")]);
    let number = |value: &Value| value.as_f64().unwrap();
    let steps = scratch.lines("run/steps.jsonl");
    assert_eq!(steps.len(), 8);
    for (step, expected) in steps.iter().zip(theirs["losses"].as_array().unwrap()) {
        println!("{} here, and {expected} in PyTorch", step["loss"]);
        assert!((number(&step["loss"]) - number(expected)).abs() < 2e-5);
    }
    let scores = scratch.json("run/eval.json");
    assert!((number(&scores["loss"]) - number(&theirs["held_out"])).abs() < 2e-5);
    assert!((number(&scores["perplexity"]).ln() - number(&scores["loss"])).abs() < 1e-6);
    assert_eq!(scores["tokens"], scratch.bytes("val.txt").len() + 1);
}

#[test]
fn it_has_pytorchs_losses_from_the_same_weights_and_sequences() {
    let scratch = Scratch::new();
    scratch.write("train.txt", text(0, 200));
    scratch.write("val.txt", text(1, 20));
    check_first_losses(&scratch);
    let tokens = scratch.bytes("train.txt").len() + 1;
    assert_eq!(scratch.lines("run/epochs.jsonl")[0]["tokens"], tokens);
    assert_says(scratch.tool("audit run").succeeded().stdout, &[&format!("tokens: {tokens} planned")]);
    gpt(&scratch, "--evaluate --out run").failed(2, &["give --eval"]);
    let other_heads = gpt(&scratch, "--heads 2 --init-weights run --train val.txt --steps 0").succeeded();
    assert_says(other_heads.stderr, &["warning: the model was", "in the run of the initial weights"]);
    assert_says(scratch.tool("audit run --step 0").succeeded().stdout, &["train.txt\", row 0, tokens "]);
}

#[test]
fn with_everything_on_the_bytes_are_equal_on_any_cluster_and_across_kills() {
    let scratch = Scratch::new();
    let _ = word_tokenizer(&scratch);
    for (at, name) in
        ["a.txt", "b/0.txt", "b/1.txt", "b/2.txt", "near.txt", "far.txt"].into_iter().enumerate()
    {
        scratch.write(name, text(at as u64, if at < 4 { 60 } else { 9 }));
    }
    let arguments = |out: &str| {
        format!(
            "{TINY} --mix a.txt=1 b=2 --format lines --tokenizer tokenizer.json --eval-set near=near.txt far=far.txt \
             --dropout 0.1 --optimizer muon --ema 0.9 --recompute --micro-batches 4 --shuffle-buffer 90 --steps 60 --out {out}"
        )
    };
    let first = gpt(&scratch, &arguments("one")).succeeded();
    assert_says(
        first.stderr,
        &["tokens/s", "source \"b\"", "66.7%", "evaluation (ema/far)", "no token lost or repeated"],
    );
    gpt(&scratch, &(arguments("threads") + " -w 3")).succeeded();
    scratch.run(GPT, 2, &arguments("processes")).succeeded();
    for (workers, steps) in [(2, 4), (3, 17), (1, 33)] {
        let _running = scratch
            .launch(GPT, &format!("{} -w {workers} --checkpoint-every 1 --resume", arguments("killed")));
        wait_until(|| {
            fs::read_to_string(scratch.path("killed/steps.jsonl"))
                .is_ok_and(|log| log.lines().count() >= steps)
        });
    }
    assert_says(scratch.run(GPT, 2, &(arguments("killed") + " --resume")).succeeded().stderr, &["resuming"]);
    for file in ["model.safetensors", "ema.safetensors", "steps.jsonl", "evaluations.jsonl", "eval.json"] {
        for run in ["threads", "processes", "killed"] {
            assert!(
                scratch.bytes(&format!("{run}/{file}")) == scratch.bytes(&format!("one/{file}")),
                "{run}/{file}"
            );
        }
    }
    let epoch = &scratch.lines("one/epochs.jsonl")[0];
    let own = String::from_utf8(scratch.bytes("a.txt")).unwrap().split_whitespace().count() + 60;
    assert_eq!(
        [&epoch["sources"]["a.txt"], &epoch["sources"]["b"], &epoch["tokens"]],
        [own, 2 * own, 3 * own]
    );

    let trained = scratch.json("one/eval.json");
    let evaluated = gpt(&scratch, &(arguments("one") + " --evaluate")).succeeded();
    assert_says(evaluated.stderr, &["not its moving average", "--init-weights"]);
    assert_eq!(scratch.json("one/eval.json")["sets"], trained["sets"]);
    scratch.tool("report one").succeeded();
    assert_says(String::from_utf8(scratch.bytes("report.html")).unwrap(), &["ema/far/perplexity"]);
}

#[test]
fn it_learns_from_its_own_stories_and_samples_without_changing_the_model() {
    let scratch = Scratch::new();
    let arguments = format!("{TINY} --steps 150 --lr 0.01");
    let sampling =
        gpt(&scratch, &format!("{arguments} --eval-every 50 --sample The --out sampling")).succeeded();
    assert!(sampling.stderr.lines().filter(|line| line.starts_with("| The")).count() >= 3, "{sampling:?}");
    gpt(&scratch, &format!("{arguments} --out plain")).succeeded();
    assert!(scratch.bytes("sampling/model.safetensors") == scratch.bytes("plain/model.safetensors"));
    // The frequencies of the letters alone give about 3.
    assert!(scratch.json("plain/eval.json")["loss"].as_f64().unwrap() < 2.0);
}

#[test]
fn it_takes_token_files_and_tables_and_names_what_is_wrong() {
    let scratch = Scratch::new();
    scratch.write("train.bin", (0..500_u16).flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    scratch.write("rows.csv", "id,body\n1,007\n2,\"a, b\"\n");
    for (data, tokens) in [("train.bin --vocabulary 500", 501), ("rows.csv --input body", 9)] {
        gpt(&scratch, &format!("{TINY} --epochs 1 --train {data} --out run-{tokens}")).succeeded();
        assert_eq!(scratch.lines(&format!("run-{tokens}/epochs.jsonl"))[0]["tokens"], tokens);
    }
    let _ = word_tokenizer(&scratch);
    scratch.write("words.txt", "w1 w2 w3");
    let padded = "--train train.bin --vocabulary 512 --tokenizer tokenizer.json --eval words.txt --steps 9 --resume --out both";
    gpt(&scratch, &format!("{TINY} {padded} --max-steps 2")).succeeded();
    assert_eq!(scratch.json("both/eval.json")["tokens"], 4);
    scratch.write(
        "tokenizer.json",
        String::from_utf8(scratch.bytes("tokenizer.json")).unwrap().replace("w3", "x3"),
    );
    gpt(&scratch, &format!("{TINY} {padded}")).failed(2, &["tokenizer was"]);
    for (arguments, parts) in [
        ("--train train.bin", &["--vocabulary"][..]),
        ("--train rows.csv --input body --eval train.bin", &["--vocabulary"]),
        ("--train rows.csv --input body --vocabulary 500", &["--tokenizer"]),
        ("--train train.bin --vocabulary 500 --validation-split 0.1", &["whole documents", "--format lines"]),
        ("--train train.bin --vocabulary 400 --batch-size 40", &["train.bin", "give ids from 0 to 399"]),
        ("--train rows.csv", &["rows.csv", "\"text\"", "body"]),
        ("--heads 3", &["no multiple of --heads"]),
        ("--end-token 256", &["--end-token"]),
        ("--train rows.csv --input body --sample a", &["give --eval"]),
    ] {
        gpt(&scratch, &format!("{TINY} --steps 1 {arguments}")).failed(2, parts);
    }
}
