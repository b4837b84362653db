//! The river program as a user runs it.

use serde_json::Value;

use crate::processes::{RIVER, Scratch, python};

const TABLE: &str = "--distances distances.npz --split-date 2020-03-16 --window 20 --stride 7 --hidden 5";

fn with_rivers() -> Scratch {
    let scratch = Scratch::new();
    python("rivers.py", &[&scratch.path("")]);
    scratch
}

#[track_caller]
fn assert_near(ours: &Value, theirs: &Value) {
    assert!(
        (ours.as_f64().unwrap() / theirs.as_f64().unwrap() - 1.0).abs() < 1e-4,
        "{ours} against {theirs}"
    );
}

#[test]
fn the_model_is_the_same_on_any_cluster_after_a_resume_in_either_phase_and_with_any_future() {
    let scratch = with_rivers();
    let common = format!(
        "{TABLE} --pretrain-steps 6 --epochs 4 --batch-size 3 --micro-batches 3 --dropout 0.1 --recurrent-dropout 0.2"
    );
    let train =
        |processes, flags: &str| scratch.run(RIVER, processes, &format!("{common} {flags}")).succeeded();
    train(1, "--train river.csv --out a");
    train(1, "--train other-future.csv --out b -w 2 --nulls 0");
    for (processes, flags) in [(1, "--max-steps 4 -w 3"), (2, "--max-steps 10"), (1, "-w 2")] {
        train(processes, &format!("--train river.csv --out c --resume {flags}"));
    }
    assert!(["b", "c"].iter().all(
        |run| scratch.bytes(&format!("{run}/model.safetensors")) == scratch.bytes("a/model.safetensors")
    ));
    assert_eq!(scratch.lines("a/evaluations.jsonl"), scratch.lines("b/evaluations.jsonl"));
    assert!(
        scratch.json("a/eval.json") == scratch.json("c/eval.json")
            && scratch.json("a/eval.json") != scratch.json("b/eval.json")
    );
}

#[test]
fn each_later_observation_is_scored_once_and_predictions_are_pytorchs() {
    let scratch = with_rivers();
    let flags = format!(
        "{TABLE} --train river.csv --targets temp_c,flow --simulated seg_tave_water,seg_outflow --out run -w 2"
    );
    let ended =
        scratch.run(RIVER, 1, &format!("{flags} --pretrain-steps 30 --lr 0.3 --patience 2")).succeeded();
    crate::support::assert_says(ended.stderr, &["stopping early"]);
    let trained = scratch.json("run/eval.json");
    scratch.run(RIVER, 2, &format!("{flags} --predict")).succeeded();
    scratch.run(RIVER, 1, &format!("{flags} --evaluate --batch-size 1")).succeeded();
    let theirs = python("rivers.py", &[&scratch.path(""), &scratch.path("run")]);
    assert!(
        ["last_day_off", "mean"].iter().all(|key| theirs[key].as_f64().unwrap().abs() < 1e-5),
        "{theirs}"
    );
    for ours in [trained, scratch.json("run/eval.json")] {
        for (key, at, own) in
            [("rmse", 0, "rmse"), ("rmse", 1, "rmse_flow"), ("nse", 0, "nse"), ("nse", 1, "nse_flow")]
        {
            assert_near(&ours[own], &theirs[key][at]);
        }
    }
}

/// Its test windows overlap, the last is padded, and it has no validation part.
#[test]
fn a_prepared_npz_is_scored_once_in_its_units() {
    let scratch = with_rivers();
    scratch
        .run(RIVER, 1, "--train prepped.npz --pretrain-steps 60 --pretrain-lr 0.03 --epochs 5 -w 2 --out run")
        .succeeded();
    scratch.run(RIVER, 1, "--eval prepped.npz --predict --out run").succeeded();
    let ours = scratch.json("run/eval.json");
    let theirs = python("rivers.py", &[&scratch.path(""), &scratch.path("run")]);
    assert_near(&ours["rmse"], &theirs["rmse"][0]);
    assert!(ours["nse"].as_f64().unwrap() > 0.7, "{ours}");
}

#[test]
fn a_table_as_pandas_or_a_spreadsheet_saves_it_gives_the_same_model() {
    let scratch = with_rivers();
    let text = String::from_utf8(scratch.bytes("river.csv")).unwrap();
    scratch.write("other.csv", text.to_uppercase().replace(",2020", ".0,2020"));
    let run = |flags: &str| {
        scratch.run(
            RIVER,
            1,
            &format!("--distances distances.npz --window 20 --pretrain-steps 1 --epochs 1 {flags}"),
        )
    };
    run("--train river.csv --out a --split-date 2020-03-16").succeeded();
    run("--train other.csv --out b --split-date 2020-03-16").succeeded();
    assert!(scratch.bytes("a/model.safetensors") == scratch.bytes("b/model.safetensors"));
    run("--train river.csv --out a --resume --split-date 2020-03-17")
        .failed(2, &["--split-date was 2020-03-16"]);
    crate::support::assert_says(
        run("--train river.csv --out a --evaluate").succeeded().stderr,
        &["--split-date was 2020-03-16 in training"],
    );
}

#[test]
fn wrong_input_is_named() {
    let scratch = with_rivers();
    let text = String::from_utf8(scratch.bytes("river.csv")).unwrap();
    scratch.write(
        "gap.csv",
        text.lines().filter(|line| !line.starts_with("12,2020-02-01")).collect::<Vec<_>>().join("\n"),
    );
    scratch.write("other.csv", text.replace("\n12,", "\n13,"));
    for (flags, parts) in [
        ("--train gap.csv", ["\"seg_air\"", "segment \"12\" on 2020-02-01"]),
        ("--train other.csv --distances distances.npz", ["distances.npz", "no segment \"13\""]),
        ("--train river.csv --split-date 2021-01-01", ["--split-date is 2021-01-01", "up to 2020-04-09"]),
        ("--train river.csv --model rgcn", ["needs a graph", "--distances"]),
        ("--train river.csv --targets flow", ["--simulated", "--pretrain-steps 0"]),
        ("--train prepped.npz --targets flow", ["prepped.npz", "its own split"]),
    ] {
        scratch.run(RIVER, 1, flags).failed(2, &parts);
    }
}
