//! Optimizers that take whole parameters, and averaged weights, against PyTorch.

use std::collections::BTreeMap;

use epochflow::callbacks::{EarlyStopping, Goal, KeepBest};
use epochflow::optim::Optimizer;
use epochflow::optim::schedule::Constant;
use epochflow::optim::{Lamb, Muon, ParameterOptimizer, ParameterUpdate};
use epochflow::prelude::*;
use epochflow::{Flags, Trainer};

use crate::gradients::network;
use crate::processes::{Scratch, python};
use crate::resume::{check_every_step, run_on};
use crate::support::*;

const NAMES: [&str; 3] = ["wide", "tall", "zero"];

fn read(path: &std::path::Path) -> BTreeMap<String, Tensor> {
    Tensor::read_safetensors(path).unwrap().into_iter().collect()
}

#[test]
fn muon_lamb_and_the_average_follow_pytorch_on_any_cluster() {
    let scratch = Scratch::new();
    python("pytorch_language.py", &["optimizers".as_ref(), &scratch.path("")]);
    let saved = read(&scratch.path("optimizers"));
    let trainer = |recipe: &Recipe, out: &str| {
        let file = scratch.path("optimizers");
        let model = move |vars: &Vars| {
            let saved = read(&file);
            let weights = NAMES.map(|name| vars.path().var_copy(name, &saved[&format!("start.{name}")]));
            // It shares shards with the others, and is updated in slices.
            let bias = vars.parameter("bias", &[3], Init::Constant(1.0));
            Ok(move |batch: &MicroBatch| {
                let term = |(name, weight): (&&str, &Tensor)| {
                    (saved[&format!("gradients.{name}")].get(batch.step() as i64) * weight).sum(None)
                };
                Loss::global(
                    &NAMES.iter().zip(&weights).map(term).fold(bias.sum(None), |sum, term| sum + term),
                )
            })
        };
        let recipe = recipe.clone().group("bias", Sgd::new(0.1), Constant).ema(0.7);
        counting(16).batch(4).train(model, recipe).micro_batches(4).out(scratch.path(out))
    };
    for (title, recipe, tolerance) in [
        // PyTorch iterates in bf16. The steps move a weight by up to about 0.03.
        ("muon", Recipe::new(Muon::new(0.02)), 1.5e-3),
        ("muon in f32", Muon::new(0.02).into(), 2e-6),
        ("adjusted in f32", Muon::new(0.02).momentum(0.8).without_nesterov().match_rms_adamw().into(), 2e-6),
        ("lamb", Lamb::new(0.02).weight_decay(0.1).into(), 2e-6),
        ("adam", Adam::new(0.02).into(), 2e-6),
    ] {
        for kind in [1, 3, 0] {
            run_on(kind, || trainer(&recipe, &format!("{title}-{kind}")));
            for (file, infix) in [("model", ""), ("ema", ".ema")] {
                let [own, first] = [kind, 1].map(|kind| format!("{title}-{kind}/{file}.safetensors"));
                let found = read(&scratch.path(&own));
                NAMES.iter().for_each(|name| {
                    assert_close(
                        &found[*name],
                        &saved[&format!("{title}{infix}.{name}")],
                        tolerance,
                        &format!("{name} in {own}"),
                    )
                });
                assert!(scratch.bytes(&own) == scratch.bytes(&first), "{own}");
            }
        }
    }
}

/// Has a step size for each name, and assigns new tensors instead of changing those that it is given.
#[derive(Debug)]
struct ByName;

impl ParameterOptimizer for ByName {
    fn learning_rate(&self) -> f64 {
        0.01
    }

    fn state(&self) -> Vec<(&'static str, f32)> {
        vec![("sum", 0.5)]
    }

    fn update_parameter(&self, update: ParameterUpdate) -> Result<()> {
        update.state[0] = &update.state[0] + update.gradient.square().mean(None);
        *update.weights = &*update.weights
            - update.gradient / update.state[0].sqrt() * update.learning_rate * update.name.len() as f64;
        Ok(())
    }
}

pub fn mixed_recipe() -> Recipe {
    Recipe::new(Lamb::new(0.01).weight_decay(0.1))
        .group("?.weight", Muon::new(0.01), Constant)
        .group("0.*", ByName, Constant)
        .no_decay("norm.*")
        .clip_norm(1.0)
        .ema(0.9)
}

pub fn averaging() -> Trainer {
    counting(150)
        .batch(20)
        .train(|vars| network(vars, true), mixed_recipe())
        .epochs(2)
        .eval_on(Source::batches([numbers(500..531)]))
}

#[test]
fn their_state_and_the_average_resume_at_every_step() {
    check_every_step(averaging);
}

#[test]
fn the_average_is_evaluated_as_its_file_is_and_training_does_not_notice() {
    let scratch = Scratch::new();
    let saving = || averaging().micro_batches(2).out(scratch.path("run"));
    let report = run_on(0, || saving().eval_every(Length::Steps(3)));
    let last = report.evaluations.last().unwrap();
    assert_eq!(scratch.json("run/eval.json")["ema"]["loss"], last.metric("ema/loss").unwrap());
    assert!(bytes(&report.weights) == bytes(&run(averaging().micro_batches(2), 1).unwrap().weights));
    let start = run(averaging().max_steps(0), 1).unwrap().weights.tensors().unwrap();
    assert!(report.weights.tensors().unwrap()["0.weight"] != start["0.weight"]);

    let mut flags = Flags::from(Cluster::workers(2));
    flags.evaluate = true;
    let from_file = averaging().micro_batches(2).init_weights(scratch.path("run/ema.safetensors")).quiet();
    let loss = in_time(move || from_file.run(flags)).unwrap().evaluations[0].loss;
    assert!(loss == last.ema.as_ref().unwrap().loss && loss != last.loss);
}

#[test]
fn early_stopping_and_the_best_checkpoint_keep_the_average_of_the_best_step() {
    let scratch = Scratch::new();
    // Training lowers the loss, so the highest comes early.
    let goal = || Goal::highest("ema/loss");
    let trainer = |out: &str| {
        let trainer =
            averaging().micro_batches(2).eval_every(Length::Steps(3)).out(scratch.path(out)).resume();
        trainer.callback(EarlyStopping::new(goal(), 100)).callback(KeepBest::new(goal()))
    };
    let report = run(trainer("whole"), 1).unwrap();
    let best = report.evaluations.iter().map(|one| (one.metric("ema/loss").unwrap(), one.steps));
    let (loss, steps) = best.reduce(|best, next| if next.0 > best.0 { next } else { best }).unwrap();
    assert!(steps < 12, "{steps}");
    assert_eq!(scratch.json("whole/eval.json")["ema"]["loss"], loss);

    let mut flags = Flags::from(Cluster::workers(1));
    flags.evaluate = true;
    let scoring = averaging().init_weights(scratch.path("whole/checkpoints/best")).quiet();
    assert_warns(
        &in_time(move || scoring.run(flags)).unwrap(),
        &["not its moving average", "best/ema.safetensors"],
    );

    run(averaging().micro_batches(2).max_steps(steps).out(scratch.path("short")), 1).unwrap();
    run(trainer("resumed").max_steps(13), 2).unwrap();
    run_on(0, || trainer("resumed"));
    for folder in ["whole", "whole/checkpoints/best", "resumed", "resumed/checkpoints/best"] {
        assert!(
            scratch.bytes(&format!("{folder}/ema.safetensors")) == scratch.bytes("short/ema.safetensors"),
            "{folder}"
        );
    }
}

#[test]
fn the_average_is_not_lost_to_a_resume_or_to_a_state_of_the_same_name() {
    #[derive(Debug)]
    struct Averaging;
    impl Optimizer for Averaging {
        fn learning_rate(&self) -> f64 {
            0.1
        }
        fn state(&self) -> Vec<(&'static str, f32)> {
            vec![("ema", 0.0)]
        }
        fn update(&self, _: epochflow::optim::Update) {}
    }

    let scratch = Scratch::new();
    let trainer = |recipe: Recipe| counting(40).batch(20).train(|vars| network(vars, false), recipe);
    let saving = |recipe| trainer(recipe).out(scratch.path("run")).resume();
    run(saving(Recipe::new(Sgd::new(0.1)).ema(0.9)), 1).unwrap();
    assert_says(
        run(saving(Recipe::new(Sgd::new(0.1))), 1).unwrap_err(),
        &["cannot resume", "moving average"],
    );
    assert!(scratch.path("run/ema.safetensors").exists());
    run(trainer(Recipe::new(Averaging)), 1).unwrap();
    assert_says(run(trainer(Recipe::new(Averaging).ema(0.9)), 1).unwrap_err(), &["called \"ema\""]);
}

#[test]
fn a_parameter_that_does_not_suit_its_optimizer_is_refused() {
    let error = run(counting(4).train(|vars| network(vars, false), Muon::new(0.1)), 2).unwrap_err();
    assert_says(error, &["Muon takes matrices", "bias", "Recipe::group"]);
    assert_says(
        run(crate::embeddings::trainer(Lamb::new(0.1)), 1).unwrap_err(),
        &["sparse gradients", "Embedding::dense"],
    );
    let averaged = run(crate::embeddings::trainer(Recipe::new(Sgd::new(0.1)).ema(0.9)), 2).unwrap();
    assert_says(averaged.warnings.join("\n"), &["the average leaves out sparse tables"]);
}
