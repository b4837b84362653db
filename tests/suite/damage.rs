//! A run never destroys a result that it did not make, and damage to a log is told from a failed epoch.

use std::fs;

use epochflow::prelude::*;

use crate::processes::{Scratch, WIDE_AND_DEEP};
use crate::resume::checkpoints;
use crate::support::*;

#[test]
fn a_run_whose_directory_is_replaced_ends_and_leaves_the_new_one_alone() {
    let scratch = Scratch::new();
    let flags = "--batch-size 24 --threads-per-worker 1 --log-samples";
    scratch.train(1, &format!("{flags} --max-steps 3 --out whole"));
    let old = scratch.start(&format!("{flags} --seed 5 --epochs 1000 --checkpoint-every 2 --out run"));
    scratch.wait_for_a_step("run");
    old.signal("STOP");
    fs::rename(scratch.path("run"), scratch.path("moved")).unwrap();
    scratch.train(1, &format!("{flags} --max-steps 3 --out run"));
    old.signal("CONT");
    old.wait().failed(2, &["was deleted or moved"]);
    crate::resume::assert_same_run(&scratch, "run");
    assert_eq!(checkpoints(&scratch, "run"), ["step-000000000003"]);
    assert!(!scratch.path("run/error.txt").exists());
}

#[test]
fn a_damaged_log_is_kept_and_named_and_condemns_no_model() {
    let scratch = Scratch::new();
    let trainer = |out: &str| {
        let trainer = Witness::default().train(counting(40).batch(8)).validation_split(0.2).epochs(4);
        trainer.log_samples().out(scratch.path(out)).resume()
    };
    let whole = run(trainer("whole"), 1).unwrap();
    let logs = ["steps.jsonl", "epochs.jsonl", "evaluations.jsonl", "files.jsonl", "samples.jsonl"];
    for (at, log) in logs.into_iter().chain(["samples/step-000000000000.parquet"]).enumerate() {
        let name = format!("{at}/{log}");
        run(trainer(&at.to_string()).max_steps(10), 1).unwrap();
        let mut damaged = scratch.bytes(&name);
        damaged[9] ^= 0x40;
        scratch.write(&name, &damaged);
        let audit = || {
            let ended = scratch.tool(&format!("audit {at}"));
            assert!(
                !format!("{ended:?}").contains("FAILED") && !ended.stderr.contains("do not use"),
                "{ended:?}"
            );
            assert_says(ended.stdout, &[log, "is damaged"]);
            scratch.tool(&format!("report {at}")).succeeded();
            assert!(!String::from_utf8(scratch.bytes("report.html")).unwrap().contains("FAILED"));
        };
        audit();

        let report = run(trainer(&at.to_string()), 1).unwrap();
        assert_says(report.warnings.concat(), &[log, "damaged"]);
        assert!(bytes(&report.weights) == bytes(&whole.weights));
        audit();
        if log.ends_with(".jsonl") {
            assert_eq!(scratch.bytes(&format!("{at}/damaged/1-{log}")), damaged);
        }
    }
    assert_eq!(scratch.lines("0/steps.jsonl"), scratch.lines("whole/steps.jsonl")[1..]);
}

#[test]
fn an_edit_that_leaves_a_log_readable_is_found_too() {
    let scratch = Scratch::new();
    run(Witness::default().train(counting(40).batch(8)).epochs(2).out(scratch.path("run")), 1).unwrap();
    let steps = String::from_utf8(scratch.bytes("run/steps.jsonl")).unwrap();
    scratch.write("run/steps.jsonl", steps.replacen("\"rows\":8", "\"rows\":7", 1));
    let ended = scratch.tool("audit run");
    assert_says(&ended.stdout, &["epoch 0: cannot be checked again", "epoch 1: passed"]);
    ended.failed(2, &["steps.jsonl is damaged", "says nothing against the model"]);
    fs::rename(scratch.path("run/checkpoints"), scratch.path("checkpoints")).unwrap();
    scratch.tool("audit run").failed(2, &["steps.jsonl is damaged", "says nothing against the model"]);
    fs::rename(scratch.path("checkpoints"), scratch.path("run/checkpoints")).unwrap();
    ["run/steps.jsonl", "run/epochs.jsonl"].iter().for_each(|log| drop(scratch.write(log, "")));
    scratch.tool("audit run").failed(2, &["is damaged"]);
}

#[test]
fn a_resume_that_goes_back_keeps_the_later_model_and_checkpoint() {
    let scratch = Scratch::new();
    let trainer =
        || Witness::default().train(counting(40).batch(8)).epochs(2).out(scratch.path("run")).resume();
    run(trainer().max_steps(4), 1).unwrap();
    run(trainer().keep_checkpoints(5), 1).unwrap();
    let model = scratch.bytes("run/model.safetensors");
    fs::remove_file(scratch.path("run/checkpoints/step-000000000010/checksums.json")).unwrap();
    assert_says(run(trainer().max_steps(6), 1).unwrap().warnings.concat(), &["damaged/1-step-000000000010"]);
    for name in ["model", "weights"] {
        assert_eq!(scratch.bytes(&format!("run/damaged/1-step-000000000010/{name}.safetensors")), model);
    }
}

#[test]
fn an_evaluation_keeps_the_results_before_it() {
    let scratch = Scratch::new();
    for (name, rows) in [("test.parquet", 5), ("other.parquet", 7)] {
        write_parquet(&scratch.path(name), &numbers(0..rows), 10);
    }
    let trainer = || Witness::default().train(counting(40).batch(8)).out(scratch.path("run")).quiet();
    let mut flags = [(); 2].map(|()| Flags::from(Cluster::workers(1)));
    flags[0].test = vec![scratch.path("test.parquet")];
    flags[1].eval = vec![scratch.path("other.parquet")];
    flags[1].evaluate = true;
    let results = flags.map(|flags| {
        let trainer = trainer();
        in_time(move || trainer.run(flags)).unwrap();
        scratch.json("run/eval.json")
    });
    let history = scratch.lines("run/results.jsonl");
    assert_eq!(history.iter().map(|line| line["result"].clone()).collect::<Vec<_>>(), results);
    for (line, (name, rows)) in history.iter().zip([("test.parquet", 5), ("other.parquet", 7)]) {
        assert!(line["data"]["paths"][0].as_str().unwrap().ends_with(name) && line["result"]["rows"] == rows);
    }
}

#[test]
fn a_start_that_fails_leaves_the_results_of_the_one_before() {
    let scratch = Scratch::new();
    let names = ["results/log.json", "results/args.json"];
    names.iter().for_each(|name| drop(scratch.write(name, "earlier")));
    scratch.run(WIDE_AND_DEEP, 1, "--results_dir results --train absent").failed(2, &["absent"]);
    assert!(names.iter().all(|name| scratch.bytes(name) == b"earlier"));
    assert_eq!(scratch.path("results").read_dir().unwrap().count(), 2);

    // The limit fails a write as a full disk does.
    let mut full = std::process::Command::new("bash");
    let script =
        r#"trap '' XFSZ; (ulimit -f 0; exec "$0" --results_dir results) 2>&1 | cat >&2; exit $PIPESTATUS"#;
    full.current_dir(scratch.path("")).args(["-c", script, WIDE_AND_DEEP]);
    crate::processes::Running::start(&mut full).wait().failed(1, &["cannot write", "args.json"]);
    assert!(names.iter().all(|name| scratch.bytes(name) == b"earlier"));
}
