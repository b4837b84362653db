//! The examples of docs/operators.md: each against a plain loop over whole batches, and on any workers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use epochflow::Trainer;
use epochflow::arrow::array::{AsArray, RecordBatch};
use epochflow::prelude::*;
use epochflow::tch::{Kind, Reduction};

use crate::oracle::{Filter, Job};
use crate::processes::Scratch;
use crate::support::*;

#[expect(dead_code)]
#[path = "../../examples/deduplicate.rs"]
mod deduplicate;
#[expect(dead_code)]
#[path = "../../examples/gradient_noise.rs"]
mod gradient_noise;
#[expect(dead_code)]
#[path = "../../examples/hard_examples.rs"]
pub mod hard_examples;
#[expect(dead_code)]
#[path = "../../examples/two_towers.rs"]
pub mod two_towers;

type Tensors = BTreeMap<String, Tensor>;

/// SGD on plain tensors, from the weights that a trainer starts with.
struct PlainLoop {
    weights: Tensors,
    rate: f64,
}

impl PlainLoop {
    fn new(trainer: Trainer, rate: f64) -> Self {
        let weights = run(trainer.max_steps(0), 1).unwrap().weights.tensors().unwrap();
        Self {
            weights: weights.into_iter().map(|(name, one)| (name, one.set_requires_grad(true))).collect(),
            rate,
        }
    }

    fn linear(&self, name: &str, input: &Tensor) -> Tensor {
        input.matmul(&self.weights[&format!("{name}.weight")].tr()) + &self.weights[&format!("{name}.bias")]
    }

    fn gradients(&self, loss: &Tensor) -> Vec<Tensor> {
        Tensor::run_backward(&[loss], &self.weights.values().collect::<Vec<_>>(), false, false)
    }

    fn step(&mut self, gradients: Vec<Tensor>) {
        for (weight, gradient) in self.weights.values_mut().zip(gradients) {
            *weight = (&*weight - gradient * self.rate).detach().set_requires_grad(true);
        }
    }

    fn assert_ends_like(&self, found: &Tensors) {
        self.weights.iter().for_each(|(name, expected)| assert_close(&found[name], expected, 2e-5, name));
    }
}

/// Returns each step's epoch and source rows, and the final weights.
fn logged(trainer: Trainer) -> (Steps, Tensors) {
    let scratch = Scratch::new();
    let report = run(trainer.out(scratch.path("run")).log_samples(), 2).unwrap();
    assert!(report.epochs.len() >= 3 && report.steps >= 30);
    (scratch.batches("run"), report.weights.tensors().unwrap())
}

fn load(blocks: impl IntoIterator<Item = Result<RecordBatch>>) -> Samples {
    Source::batches(blocks.into_iter().map(Result::unwrap)).load().unwrap()
}

fn rows_of(data: &Samples, columns: &str, width: i64, rows: &[i64]) -> Tensor {
    data.floats(columns, width).unwrap().index_select(0, &Tensor::from_slice(rows))
}

#[test]
fn deduplicate_keeps_the_rows_of_a_plain_loop() {
    let data = load((0..12).map(deduplicate::block));
    let texts = data.column("text").unwrap().as_string::<i32>();
    let job = Job {
        files: vec![100; 12],
        group_rows: 100,
        seed: 0,
        epochs: 3,
        batch: 36,
        buffer: 400,
        filters: [Filter::NONE; 3],
    };
    let mut seen = BTreeSet::new();
    let expected = job.steps_keeping(|epoch, row| seen.insert((epoch, texts.value(row as usize))));
    let (steps, weights) = logged(deduplicate::trainer().unwrap());
    assert_eq!(steps, expected);

    let mut plain = PlainLoop::new(deduplicate::trainer().unwrap(), 0.3);
    for (_, rows) in expected {
        let errors = plain.linear("layer", &rows_of(&data, "x", 1, &rows)) - rows_of(&data, "y", 1, &rows);
        plain.step(plain.gradients(&errors.square().mean(None)));
    }
    plain.assert_ends_like(&weights);
    assert_same_and_resumable(|| deduplicate::trainer().unwrap());
}

#[test]
fn hard_examples_draws_rows_by_the_losses_of_a_plain_loop() {
    let data = load((0..6).map(hard_examples::block));
    let (steps, weights) = logged(hard_examples::trainer().unwrap());
    let mut plain = PlainLoop::new(hard_examples::trainer().unwrap(), 0.5);
    let mut row_weights = [1.0; 600];
    for epoch in steps.chunk_by(|left, right| left.0 == right.0) {
        let mut reports = vec![Vec::new(); 600];
        for (_, rows) in epoch {
            let logits = plain.linear("layer", &rows_of(&data, "x,y", 2, rows));
            let labels = rows_of(&data, "label", 1, rows);
            let losses =
                logits.binary_cross_entropy_with_logits::<Tensor>(&labels, None, None, Reduction::None);
            for (at, &row) in (0..).zip(rows) {
                reports[row as usize].push(losses.double_value(&[at, 0]) + hard_examples::LEAST_WEIGHT);
            }
            plain.step(plain.gradients(&losses.mean(None)));
        }
        let total: f64 = row_weights.iter().sum();
        assert_eq!(reports.iter().map(Vec::len).sum::<usize>(), 600);
        for (reports, weight) in reports.iter().zip(&mut row_weights) {
            // A row's count is rounded, and so is its block's.
            assert!((reports.len() as f64 - 600.0 * *weight / total).abs() < 1.25, "epoch {}", epoch[0].0);
            if !reports.is_empty() {
                *weight = reports.iter().sum::<f64>() / reports.len() as f64;
            }
        }
        let most = reports.iter().map(Vec::len).max().unwrap();
        assert!(if epoch[0].0 == 0 { most == 1 } else { most >= 4 }, "{most}");
    }
    plain.assert_ends_like(&weights);
    assert_same_and_resumable(|| hard_examples::trainer().unwrap());
}

#[test]
fn two_towers_follows_a_plain_loop_over_whole_batches() {
    let clicks = load([two_towers::clicks()]);
    let items = load([two_towers::items()]);
    let (steps, weights) = logged(two_towers::trainer().unwrap());
    let mut plain = PlainLoop::new(two_towers::trainer().unwrap(), 0.1);
    for (_, rows) in steps {
        let clicked =
            Vec::try_from(rows_of(&clicks, "item", 1, &rows).to_kind(Kind::Int64).view(-1)).unwrap();
        let users = plain.linear("user", &rows_of(&clicks, "user_?", 4, &rows));
        let logits = users.matmul(&plain.linear("item", &rows_of(&items, "item_?", 4, &clicked)).tr());
        plain.step(plain.gradients(&-logits.log_softmax(1, None).diag(0).mean(None)));
    }
    plain.assert_ends_like(&weights);
    assert_same_and_resumable(|| two_towers::trainer().unwrap());
}

#[test]
fn gradient_noise_clips_as_a_plain_loop_does_and_adds_noise_of_its_size() {
    let data = load([gradient_noise::points()]);
    let trainer = |noise| gradient_noise::trainer(noise).unwrap();
    let (steps, weights) = logged(trainer(0.0));
    let mut plain = PlainLoop::new(trainer(0.0), 0.05);
    let mut factors = Vec::new();
    for (_, rows) in steps {
        let mut total: Vec<_> = plain.weights.values().map(Tensor::zeros_like).collect();
        for part in rows.chunks(rows.len() / 8) {
            let predicted =
                plain.linear("output", &plain.linear("hidden", &rows_of(&data, "x", 1, part)).tanh());
            let gradients = plain.gradients(&(predicted - rows_of(&data, "y", 1, part)).square().mean(None));
            let norm =
                Tensor::cat(&gradients.iter().map(|one| one.flatten(0, -1)).collect::<Vec<_>>(), 0).norm();
            let factor = (gradient_noise::MOST_NORM / norm.double_value(&[])).min(1.0);
            total.iter_mut().zip(gradients).for_each(|(total, gradient)| *total += gradient * factor / 8.0);
            factors.push(factor);
        }
        plain.step(total);
    }
    assert!(factors.contains(&1.0) && factors.iter().any(|&factor| factor < 0.5));
    plain.assert_ends_like(&weights);

    let [quiet, noisy] =
        [0.0, 0.01].map(|noise| run(trainer(noise).max_steps(1), 1).unwrap().weights.tensors().unwrap());
    let noise: Vec<_> = quiet.iter().map(|(name, quiet)| ((&noisy[name] - quiet) / 0.05).view(-1)).collect();
    assert!((Tensor::cat(&noise, 0).std(true).double_value(&[]) - 0.01).abs() < 0.002);
    assert!(
        (&noise[0] - &noise[1]).abs().mean(None).double_value(&[]) > 0.005,
        "two parameters got the same noise"
    );
    assert_same_and_resumable(|| trainer(0.01));
}

#[test]
fn the_built_examples_give_the_same_model_on_real_processes() {
    let examples = Path::new(env!("PROGRAMS")).join("examples");
    for name in ["deduplicate", "hard_examples", "two_towers", "gradient_noise", "custom_operator"] {
        let scratch = Scratch::new();
        scratch.write(
            "pipelines/data/all.parquet",
            std::fs::read(concat!(env!("CHECKOUT"), "/pipelines/data/fashion-mnist.parquet")).unwrap(),
        );
        let program = examples.join(name);
        let program = program.to_str().unwrap();
        scratch.run(program, 1, "--out whole --micro-batches 4").succeeded();
        scratch.run(program, 1, "--out parts --micro-batches 4 -w 3 --max-steps 25").succeeded();
        scratch.run(program, 2, "--out parts --micro-batches 4 --resume").succeeded();
        assert!(
            scratch.bytes("whole/model.safetensors") == scratch.bytes("parts/model.safetensors"),
            "{name}"
        );
    }
}
