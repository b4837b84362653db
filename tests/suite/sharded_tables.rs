//! `--shard-tables`, against the same run with whole tables in one process.

use std::fs;
use std::path::Path;

use epochflow::callbacks::{Callback, Run};
use epochflow::prelude::*;
use epochflow::reports::{Report, Step};
use epochflow::tch::{Device, Kind};
use epochflow::{Trainer, WireFormat};

use crate::embeddings;
use crate::processes::{Scratch, WIDE_AND_DEEP};
use crate::resume::checkpoints;
use crate::support::*;

/// Returns process 0's report. Only that process gets the run directory.
pub fn run_sharded(processes: usize, workers: usize, out: &Path, trainer: impl Fn() -> Trainer) -> Report {
    let sharded = |process| if process == 0 { trainer().out(out).resume() } else { trainer() }.shard_tables();
    run_over_tcp(processes, workers, sharded).into_iter().collect::<Result<Vec<_>>>().unwrap().remove(0)
}

#[track_caller]
fn assert_same_files(scratch: &Scratch, run: &str, names: &[&str]) {
    for name in names {
        let [found, expected] = [run, "whole"].map(|run| fs::read(scratch.path(run).join(name)).unwrap());
        assert!(found == expected, "{run} has another {name}");
    }
}

/// Has its phase go back to the weights after this step.
struct KeepStep(u64);

impl Callback for KeepStep {
    fn on_step(&mut self, step: &Step, run: &mut Run) -> Result<()> {
        if step.step == self.0 { run.keep_weights() } else { Ok(()) }
    }
}

#[test]
fn every_file_is_that_of_whole_tables_on_any_cluster_and_after_a_resume_at_any_step() {
    for wire in [WireFormat::F32, WireFormat::Bf16] {
        let scratch = Scratch::new();
        let trainer = || {
            let recipe = Recipe::new(Adam::adamw(0.05, 0.1)).clip_norm(0.5).ema(0.9).log_norms(3);
            embeddings::trainer(recipe)
                .micro_batches(5)
                .wire_format(wire)
                .eval_on(Source::batches([numbers(0..35)]))
        };
        run(trainer().out(scratch.path("whole")), 1).unwrap();
        let last =
            ["weights", "optimizer"].map(|name| format!("checkpoints/step-000000000008/{name}.safetensors"));
        let names =
            ["model.safetensors", "ema.safetensors", "steps.jsonl", "evaluations.jsonl", &last[0], &last[1]];
        for (processes, workers) in [(1, 2), (2, 1), (3, 2), (6, 1)] {
            let name = format!("{processes}-{workers}");
            run_sharded(processes, workers, &scratch.path(&name), trainer);
            assert_same_files(&scratch, &name, &names);
        }
        for steps in 1..=8 {
            match steps % 4 {
                // Only the first of these has whole tables, since a resume keeps them sharded.
                1 => run(trainer().max_steps(steps).out(scratch.path("resumed")).resume(), 2).unwrap(),
                rest => {
                    run_sharded(2 + rest as usize, 1, &scratch.path("resumed"), || trainer().max_steps(steps))
                }
            };
        }
        run(trainer().out(scratch.path("resumed")).resume(), 1).unwrap();
        assert_eq!(scratch.json("resumed/run.json")["settings"]["shard_tables"], true);
        assert_same_files(&scratch, "resumed", &[names[0], names[1], names[2], names[5]]);
    }
}

#[test]
fn phases_and_kept_weights_reach_every_holder_and_survive_a_resume() {
    let scratch = Scratch::new();
    let trainer = || {
        let first = embeddings::trainer(Adagrad::new(0.3)).micro_batches(3).callback(KeepStep(2));
        let second =
            first.then(counting(30).batch(6), Recipe::new(Sgd::new(0.1).momentum(0.9)).freeze("small.*"));
        second.callback(KeepStep(10)).eval_on(Source::batches([numbers(0..35)]))
    };
    let whole = run(trainer().out(scratch.path("whole")), 1).unwrap();
    let sharded = run_sharded(3, 1, &scratch.path("sharded"), trainer);
    assert_eq!(sharded.evaluations.last().unwrap().loss, whole.evaluations.last().unwrap().loss);
    for (processes, steps) in [(2, 4), (3, 12), (2, 13)] {
        run_sharded(processes, 2, &scratch.path("resumed"), || trainer().max_steps(steps));
    }
    for run in ["sharded", "resumed"] {
        assert_same_files(&scratch, run, &["model.safetensors", "steps.jsonl"]);
    }
}

/// Each value is a row of both tables, the first of which goes to a file in several pieces.
fn direct(rate: f64) -> Trainer {
    let model = |vars: &Vars| {
        let tables = [("large", 40), ("small", 3)]
            .map(|(name, width)| Embedding::new(vars / name, 60_000, width, Init::Normal(1.0)).unwrap());
        Ok(move |batch: &MicroBatch| {
            let ids = batch.tensor("value")?;
            let rows = [
                tables[0].forward(&ids, batch)?,
                tables[1].forward(&ids, batch)?,
                tables[0].forward(&ids, batch)?,
            ];
            Loss::per_row(&Tensor::cat(&rows, 1).square().sum_dim_intlist(1, false, None))
        })
    };
    let values = numbers((0..400).map(|row| 59_999 * (row % 2) + (row % 4 / 2) * (1 - 2 * (row % 2))));
    Pipeline::read(Source::batches([values]))
        .shuffle_buffer(0)
        .batch(40)
        .train(model, Sgd::new(rate))
        .micro_batches(4)
}

#[test]
fn a_row_travels_once_in_a_step_however_often_it_is_used() {
    let scratch = Scratch::new();
    let epoch = run_sharded(2, 2, &scratch.path("run"), || direct(0.01)).epochs.remove(0);
    // A process asks for two rows of each table, answers for two, and sends the gradients of two with their ids.
    let expected = 4 * (2 * 2 + 2 * 43 + 2 * 45);
    for own in epoch.workers.chunks(2) {
        let sent = own.iter().map(|usage| usage.gradient_bytes_sent).sum::<u64>() as f64 / epoch.steps as f64;
        assert!((0.8..=1.0).contains(&(sent / f64::from(expected))), "{sent} bytes");
    }
}

#[test]
fn initial_weights_are_dealt_to_their_holders_and_bad_ones_are_named() {
    let scratch = Scratch::new();
    let random = |width| Tensor::randn([60_000, width], (Kind::Float, Device::Cpu));
    let write = |name: &str, large: Tensor| {
        Tensor::write_safetensors(&[("old.weight", large), ("small.weight", random(3))], scratch.path(name))
            .unwrap();
    };
    let from = |name: &str| {
        direct(0.01).init_weights(scratch.path(name)).rename_weights("old", "large").new_weights("small.*")
    };
    write("half", random(40).to_kind(Kind::Half));
    run(from("half").out(scratch.path("whole")), 1).unwrap();
    let only_first = |name: &'static str| {
        move |process| if process == 0 { from(name) } else { direct(0.01) }.shard_tables()
    };
    let saved = |process| {
        if process == 0 { only_first("half")(0).out(scratch.path("run")) } else { only_first("half")(1) }
    };
    let report = run_over_tcp(2, 1, saved).remove(0).unwrap();
    assert_same_files(&scratch, "run", &["model.safetensors"]);
    assert_says(report.weights.tensors().unwrap_err(), &["only its own rows", "model.safetensors"]);

    let infinite = random(40);
    let _ = infinite.get(59_990).fill_(f64::INFINITY);
    write("infinite", infinite);
    write("narrow", random(39));
    for (name, problem) in
        [("infinite", "\"large.weight\" is not finite"), ("narrow", "has the shape [60000, 39]")]
    {
        run_over_tcp(3, 1, only_first(name))
            .into_iter()
            .for_each(|report| assert_says(report.unwrap_err(), &[name, problem]));
    }
}

#[test]
fn a_run_says_when_sharding_does_nothing_or_loses_the_tables() {
    let lost = run_over_tcp(2, 1, |_| direct(0.01).shard_tables()).remove(0).unwrap();
    assert_warns(&lost, &["lost when the run ends", "--out"]);
    let dense = Witness::default().train(counting(4)).shard_tables();
    assert_warns(&run(dense, 1).unwrap(), &["--shard-tables changes nothing"]);
    let differing =
        run_over_tcp(2, 1, |process| if process == 0 { direct(0.01).shard_tables() } else { direct(0.01) });
    differing
        .into_iter()
        .for_each(|report| assert_says(report.unwrap_err(), &["--shard-tables is true on process 0"]));
}

#[test]
fn wide_and_deep_trains_is_killed_resumes_and_predicts_as_with_whole_tables() {
    let scratch = Scratch::new();
    let features = r#"
        label = { column = "label" }
        [features]
        user = { kind = "hashed", buckets = 5000, embedding = 8 }
        items = { kind = "hashed", buckets = 700, embedding = 4, separators = " " }
        both = { kind = "crossed", keys = ["user", "items"], buckets = 900, deep = false }
    "#;
    scratch.write("features.toml", features);
    let row = |row: i64| format!("{},u{},{} {}\n", row % 3 % 2, row * row % 997, row % 53, row % 3);
    scratch.write("clicks.csv", format!("label,user,items\n{}", (0..6000).map(row).collect::<String>()));
    let model = "--features features.toml --deep_hidden_units 16 --micro-batches 4 --eval clicks.csv";
    let flags = format!("{model} --train clicks.csv --batch-size 50 --epochs 2 --resume");
    scratch.run(WIDE_AND_DEEP, 1, &format!("{flags} --out whole")).succeeded();

    let sharded = format!("{flags} --shard-tables --checkpoint-every 10 --out run");
    let hosts = scratch.hosts(4);
    let running: Vec<_> =
        (0..4).map(|index| scratch.launch(WIDE_AND_DEEP, &format!("{sharded} {hosts} -p {index}"))).collect();
    crate::processes::wait_until(|| {
        scratch.path("run/checkpoints").exists() && checkpoints(&scratch, "run").len() > 1
    });
    drop(running);
    scratch.run(WIDE_AND_DEEP, 5, &sharded).succeeded();
    assert_same_files(&scratch, "run", &["model.safetensors", "steps.jsonl", "evaluations.jsonl"]);

    scratch.run(WIDE_AND_DEEP, 1, &format!("{model} --predict --out whole")).succeeded();
    scratch.run(WIDE_AND_DEEP, 3, &format!("{model} --predict --shard-tables --out run")).succeeded();
    let [found, expected] =
        ["run", "whole"].map(|run| rows_of(scratch.path(run).join("predictions")).unwrap());
    assert!(found.len() == 6000 && found == expected);
}
