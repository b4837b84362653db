//! A run that is stopped or killed, and resumed on any workers, is the uninterrupted run.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use epochflow::Trainer;
use epochflow::optim::schedule::{Ranges, Warmup};
use epochflow::prelude::*;
use epochflow::reports::Report;
use serde_json::Value;

use crate::gradients::network;
use crate::processes::Scratch;
use crate::support::*;

/// The model, and the logs without what is measured.
fn record(scratch: &Scratch, run: &str) -> (Vec<u8>, Vec<Value>, Vec<Value>, Vec<[u64; 4]>) {
    let mut epochs = scratch.lines(&format!("{run}/epochs.jsonl"));
    for line in &mut epochs {
        line.as_object_mut().unwrap().retain(|name, _| {
            !["seconds", "rows_per_s", "tokens_per_s", "rss_bytes", "time", "workers"].contains(&&name[..])
        });
    }
    let model = fs::read(scratch.path(run).join("model.safetensors")).unwrap();
    epochs.extend(scratch.lines(&format!("{run}/evaluations.jsonl")));
    (model, scratch.lines(&format!("{run}/steps.jsonl")), epochs, scratch.samples(run))
}

#[track_caller]
pub fn assert_same_run(scratch: &Scratch, run: &str) {
    let found = record(scratch, run);
    let expected = record(scratch, "whole");
    assert_eq!((&found.1, &found.2), (&expected.1, &expected.2), "{run}");
    assert!(found.3 == expected.3, "the samples of {run} differ");
    assert!(found.0 == expected.0, "the model of {run} differs");
}

fn trainer(pipeline: Pipeline, out: &Path) -> Trainer {
    let recipe =
        Recipe::new(Adam::new(0.01)).schedule(Ranges::new().warmup(2, Warmup::FromRate(0.0))).clip_norm(0.5);
    pipeline
        .train(|vars| network(vars, true), recipe)
        .epochs(2)
        .micro_batches(3)
        .log_samples()
        .out(out)
        .resume()
}

/// On one of four kinds of cluster.
pub fn run_on(kind: u64, trainer: impl Fn() -> Trainer) -> Report {
    match kind % 4 {
        0 => run_over_tcp(2, 2, |_| trainer()).remove(0),
        workers => run(trainer(), workers as usize),
    }
    .unwrap()
}

pub fn check_every_step(trainer: impl Fn() -> Trainer) {
    let trainer = |out: &Path| trainer().micro_batches(3).log_samples().out(out).resume();
    let scratch = Scratch::new();
    run_on(1, || trainer(&scratch.path("whole")));
    let steps = scratch.lines("whole/steps.jsonl").len() as u64;
    assert!(steps >= 14);
    for stop in 0..=steps {
        let once = format!("once-{stop}");
        run_on(stop, || trainer(&scratch.path(&once)).max_steps(stop));
        run_on(stop + 1, || trainer(&scratch.path(&once)));
        assert_same_run(&scratch, &once);
        run_on(stop, || trainer(&scratch.path("often")).max_steps(stop));
    }
    run_on(2, || trainer(&scratch.path("often")));
    assert_same_run(&scratch, "often");
}

fn check_pipeline(pipeline: impl Fn() -> Pipeline) {
    let evaluating = || trainer(pipeline(), Path::new("")).eval_on(Source::batches([numbers(500..531)]));
    check_every_step(|| evaluating().eval_every(Length::Epochs(0.5)));
}

#[test]
fn stopping_at_every_step_in_turn_changes_nothing() {
    let files = counting_files(&[200], 16);
    check_pipeline(|| Pipeline::read(files.path()).shuffle_buffer(64).batch(25));
}

#[test]
fn nor_does_it_with_stages_that_drop_and_add_rows_everywhere() {
    let files = counting_files(&[90, 110], 7);
    check_pipeline(|| {
        let unless = |divisor| {
            move |samples: &Samples| Ok(mask(samples, |value| value % divisor != 0 && value / 30 != 2))
        };
        let twice = |samples: &Samples| {
            let copies = values(samples).iter().flat_map(|&value| [value, value + 1001]);
            Ok((numbers(copies), (0..2 * samples.len()).map(|copy| copy / 2).collect()))
        };
        let shuffled = Pipeline::read(files.path()).filter(unless(3)).shuffle_buffer(21);
        shuffled.filter(unless(5)).flat_map(twice).batch(24).filter(unless(4))
    });
}

#[test]
fn nor_does_it_when_whole_batches_and_epochs_are_emptied() {
    let keep = |samples: &Samples| Ok(mask(samples, |value| value < 80 && samples.epoch() != 1));
    let evaluating = || {
        trainer(counting(100).shuffle_buffer(0).batch(10).filter(keep), Path::new(""))
            .eval_on(Source::batches([numbers(50..81)]))
    };
    check_every_step(|| evaluating().epochs(3));
    let report = run(
        Witness::default()
            .train(counting(100).shuffle_buffer(0).batch(10).filter(keep))
            .eval_on(Source::batches([numbers(0..5)]))
            .epochs(3),
        2,
    );
    assert_eq!(report.unwrap().evaluations.iter().map(|one| one.steps).collect::<Vec<_>>(), [8, 16]);
}

#[test]
fn a_resume_in_mid_warmup_trains_exactly_the_other_rows_at_the_same_rates() {
    let scratch = Scratch::new();
    let whole = Witness::default();
    let trainer = |witness: &Witness, out: &str| {
        let recipe = Recipe::new(Sgd::new(0.1).momentum(0.9))
            .schedule(Ranges::new().warmup(1, Warmup::FromBatchSize(4)));
        counting(101).batch(12).train(witness.model(), recipe).out(scratch.path(out)).resume()
    };
    let rates = |run: &str| {
        scratch.lines(&format!("{run}/steps.jsonl")).iter().map(|line| line["lr"].clone()).collect::<Vec<_>>()
    };
    run(trainer(&whole, "whole"), 1).unwrap();
    for (out, workers) in [("two", 2), ("five", 5)] {
        let rest = Witness::default();
        run(trainer(&Witness::default(), out).max_steps(3), 3).unwrap();
        assert_eq!(run(trainer(&rest, out), workers).unwrap().epochs[0].rows, 101);
        assert_eq!((rest.epoch(0).len(), &rest.steps()[..]), (65, &whole.steps()[3..]));
        assert_eq!(rates(out), rates("whole"));
    }
}

#[test]
fn a_resume_reads_no_window_that_was_finished() {
    let files = counting_files(&[1000], 10);
    let scratch = Scratch::new();
    let read = Arc::new(AtomicU64::new(0));
    let trainer = || {
        let read = read.clone();
        let count = move |samples: &Samples| {
            read.fetch_add(samples.len() as u64, SeqCst);
            Ok(samples.records().clone())
        };
        Witness::default()
            .train(Pipeline::read(files.path()).map(count).shuffle_buffer(100).batch(50))
            .out(scratch.path("run"))
    };
    run(trainer().max_steps(17), 2).unwrap();
    read.store(0, SeqCst);
    run(trainer().resume(), 3).unwrap();
    assert_eq!(read.load(SeqCst), 200);
}

pub fn checkpoints(scratch: &Scratch, run: &str) -> Vec<String> {
    let entries = fs::read_dir(scratch.path(run).join("checkpoints")).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_damaged_checkpoint_is_named_and_passed_over_and_the_last_is_never_given_up() {
    let scratch = Scratch::new();
    let trainer = |out: &str| trainer(counting(100).batch(10), &scratch.path(out));
    // Only a run's last checkpoint is sure not to give way to a newer one.
    [3, 10, 20].into_iter().for_each(|stop| drop(run(trainer("whole").max_steps(stop), 1).unwrap()));
    assert_eq!(checkpoints(&scratch, "whole"), ["step-000000000010", "step-000000000020"]);
    for file in ["index.json", "weights.safetensors", "optimizer.safetensors", "checksums.json"] {
        [4, 7, 10, 13]
            .into_iter()
            .for_each(|stop| drop(run(trainer(file).max_steps(stop).keep_checkpoints(3), 2).unwrap()));
        let cut = |step: u64| {
            let path = scratch.path(file).join(format!("checkpoints/step-{step:012}/{file}"));
            fs::write(&path, &fs::read(&path).unwrap()[..40]).unwrap();
        };
        cut(13);
        cut(10);
        // What a kill in the middle of a save leaves.
        fs::create_dir(scratch.path(file).join("checkpoints/.unfinished")).unwrap();
        let warnings = run(trainer(file), 3).unwrap().warnings.concat();
        assert_says(warnings, &["step-000000000013\" is damaged", "step-000000000010\" is damaged"]);
        assert_same_run(&scratch, file);
        for name in checkpoints(&scratch, file) {
            cut(name["step-".len()..].parse().unwrap());
        }
        assert_says(run(trainer(file), 1).unwrap_err(), &["no other is whole"]);
        assert_same_run(&scratch, file);
    }
}

#[test]
fn a_save_that_fails_ends_the_run_and_keeps_the_checkpoint_before() {
    let scratch = Scratch::new();
    let trainer = |out: &str| trainer(counting(100).batch(10), &scratch.path(out)).keep_checkpoints(1);
    run(trainer("whole"), 1).unwrap();
    run(trainer("run").max_steps(4), 2).unwrap();
    let obstacle = scratch.path("run/checkpoints/.unfinished");
    fs::write(&obstacle, "").unwrap();
    assert_says(run(trainer("run"), 2).unwrap_err(), &["cannot write", "checkpoints/step-"]);
    fs::remove_file(obstacle).unwrap();
    assert_eq!(checkpoints(&scratch, "run"), ["step-000000000004"]);
    run(trainer("run"), 2).unwrap();
    assert_same_run(&scratch, "run");
}

#[test]
fn a_change_that_would_break_a_guarantee_is_named_and_loses_nothing() {
    let scratch = Scratch::new();
    let sizes = [30, 30, 30];
    let attempt = |change: fn(&Path), adjust: fn(Pipeline, &Path) -> Trainer| {
        // Each time at another mount point.
        let files = counting_files(&sizes, 10);
        change(files.path());
        run(adjust(Pipeline::read(files.path()), &scratch.path("run")), 2)
    };
    let same: fn(Pipeline, &Path) -> Trainer = |data, out| trainer(data.batch(10), out);
    attempt(|_| (), |data, out| trainer(data.shuffle_buffer(40).batch(10), out).max_steps(4)).unwrap();
    let before = record(&scratch, "run");
    for (outcome, change) in [
        (attempt(|data| write_parquet(&data.join("new"), &numbers([1]), 1), same), "\"new\" was added"),
        (
            attempt(|data| fs::remove_file(data.join("001.parquet")).unwrap(), same),
            "\"001.parquet\" was removed",
        ),
        (
            attempt(|data| write_parquet(&data.join("002.parquet"), &numbers(0..30), 10), same),
            "\"002.parquet\" was rewritten",
        ),
        (attempt(|_| (), |data, out| trainer(data.batch(9), out)), "--batch-size was 10 and is now 9"),
        (
            attempt(|_| (), |data, out| trainer(data.shuffle_buffer(0).batch(10), out)),
            "--shuffle-buffer was 40 and is now 0",
        ),
        (attempt(|_| (), |data, out| trainer(data.batch(10), out).seed(1)), "--seed was 0 and is now 1"),
        (
            attempt(|_| (), |data, out| trainer(data.batch(10), out).micro_batches(2)),
            "--micro-batches was 3 and is now 2",
        ),
        (
            attempt(|_| (), |data, out| Witness::default().train(data.batch(10)).out(out).resume()),
            "\"guess\" is missing",
        ),
        (
            attempt(
                |_| (),
                |data, out| {
                    data.batch(10)
                        .train(|vars| network(vars, true), Sgd::new(0.1).momentum(0.9))
                        .out(out)
                        .resume()
                },
            ),
            "kept no \"momentum_buffer\"",
        ),
    ] {
        assert_says(outcome.unwrap_err(), &["cannot resume", change, "--init-weights"]);
        assert!(record(&scratch, "run") == before);
    }
    assert_eq!(attempt(|_| (), same).unwrap().epochs.len(), 2);
}
