//! Stages on gradients and on new weights, and a model's all-gather.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use epochflow::optim::{Muon, schedule::Constant};
use epochflow::prelude::*;
use epochflow::tch::{Device, Kind};
use epochflow::{Precision, Trainer};

use crate::processes::{Scratch, python};
use crate::support::*;

/// A table, and a layer that spans several shards. Its loss has a count of its own, so a micro-batch may defer the division.
fn model(vars: &Vars) -> Result<impl Model + use<>> {
    let table = Embedding::new(vars / "table", 50, 8, Init::Normal(1.0))?;
    let hidden = Dense::new(vars / "hidden", 8, 9000)?;
    let output = Dense::new(vars / "output", 9000, 1)?;
    Ok(move |batch: &MicroBatch| {
        let rows = table.forward(&batch.classes("value", 50)?, batch)?;
        let errors = output.forward(&hidden.forward(&rows)?.tanh())?.to_kind(Kind::Float)
            - batch.floats("value", 1)?.sin();
        Loss::counted(&errors.square().sum(None), 0.7 * batch.len() as f64)
    })
}

pub fn train(recipe: Recipe) -> Trainer {
    counting(40).batch(12).train(model, recipe).micro_batches(3)
}

/// Each stage depends on all of its parameter, so one that saw only a shard would show.
pub fn all_stages() -> Recipe {
    Recipe::new(Sgd::new(0.01))
        .micro_batch_stage("unit", |gradients, context| {
            let norm = gradients.iter().map(|one| one.values.norm().double_value(&[])).fold(0.0, f64::hypot);
            gradients.iter_mut().for_each(|one| one.values /= norm);
            context.log("rows", context.rows as f64);
            Ok(())
        })
        .gradient_stage("centre", "*.weight", |gradient, context| {
            gradient.values = &gradient.values - gradient.values.mean(None) + 0.01 * context.rng().uniform();
            Ok(())
        })
        .after_update("shrink", "*.weight", |weights, _| {
            weights.values /= 1.0 + weights.values.abs().max() * 0.1;
            Ok(())
        })
}

fn weights_after(trainer: Trainer, steps: u64) -> BTreeMap<String, Tensor> {
    run(trainer.max_steps(steps), 2).unwrap().weights.tensors().unwrap()
}

#[test]
fn stages_see_whole_parameters_and_keep_every_promise() {
    assert_same_and_resumable(|| {
        train(all_stages().clip_norm(0.5).ema(0.9).group("hidden.weight", Muon::new(0.01), Constant))
    });

    let before = weights_after(train(all_stages()), 0);
    let seen = Arc::new(Mutex::new(BTreeMap::new()));
    let shared = seen.clone();
    let recipe = Recipe::new(Sgd::new(1.0))
        .gradient_stage("ones", "*", move |gradient, _| {
            let rows = gradient.rows.as_ref().map(|rows| Vec::<i64>::try_from(rows).unwrap());
            shared
                .lock()
                .unwrap()
                .insert(gradient.name.to_owned(), (gradient.shape.to_vec(), gradient.values.size(), rows));
            gradient.values = gradient.values.ones_like();
            Ok(())
        })
        .after_update("twice", "table.*", |weights, _| {
            weights.values *= 2.0;
            Ok(())
        });
    let after = weights_after(train(recipe), 1);
    let seen = seen.lock().unwrap();
    assert_eq!(seen["hidden.weight"], (vec![9000, 8], vec![9000, 8], None));
    assert_close(&after["hidden.weight"], &(&before["hidden.weight"] - 1.0), 1e-6, "the layer");
    let (shape, size, Some(rows)) = &seen["table.weight"] else { panic!("a table has rows") };
    assert!(*shape == [50, 8] && *size == [12, 8] && rows.is_sorted());
    let rows = Tensor::from_slice(rows);
    let expected = before["table.weight"].index_copy(
        0,
        &rows,
        &((before["table.weight"].index_select(0, &rows) - 1.0) * 2.0),
    );
    assert_close(&after["table.weight"], &expected, 1e-6, "the table");
}

#[test]
fn logged_norms_are_those_of_the_true_gradient_and_change_no_weight() {
    let scratch = Scratch::new();
    let recipe = || Recipe::new(Adam::new(1e-3)).clip_norm(0.1).ema(0.5);
    let plain = run(train(recipe()).out(scratch.path("plain")), 1).unwrap();
    let logged = run_over_tcp(2, 2, |process| {
        let trainer = train(recipe().log_norms(2));
        if process == 0 { trainer.out(scratch.path("run")) } else { trainer }
    });
    assert!(bytes(&plain.weights) == bytes(&logged[1].as_ref().unwrap().weights));
    assert!(scratch.bytes("plain/ema.safetensors") == scratch.bytes("run/ema.safetensors"));

    let steps = scratch.lines("run/steps.jsonl");
    assert!(steps[1].get("scalars").is_none());
    let scalars = steps[2]["scalars"].as_object().unwrap();
    let norms = scalars.iter().filter(|(name, _)| name.starts_with("gradient_norm/"));
    assert_eq!((norms.clone().count(), scalars.len()), (5, 9));
    let total = norms.map(|(_, norm)| norm.as_f64().unwrap()).fold(0.0, f64::hypot);
    assert!((total / steps[2]["gradient_norm"].as_f64().unwrap() - 1.0).abs() < 1e-6);
    let expected =
        weights_after(train(recipe()), 3)["hidden.weight"].to_kind(Kind::Double).norm().double_value(&[]);
    assert!((scalars["weight_norm/hidden.weight"].as_f64().unwrap() - expected).abs() < 1e-9);
    let shown = python("tensorboard_scalars.py", &[&scratch.path("run")]);
    assert_eq!(shown["scalars/weight_norm/hidden.weight"].as_array().unwrap().len(), 2, "{shown}");
}

#[test]
fn stages_see_no_loss_scale_and_hide_no_overflow() {
    let clamped = || {
        Recipe::new(Sgd::new(0.001))
            .micro_batch_stage("clamp", |gradients, _| {
                for one in gradients {
                    one.values = one.values.nan_to_num(0.0, 0.0, 0.0).clamp(-0.05, 0.05);
                }
                Ok(())
            })
            .gradient_stage("shift", "*", |gradient, _| {
                gradient.values = gradient.values.nan_to_num(0.0, 0.0, 0.0) + 0.01;
                Ok(())
            })
    };
    let scratch = Scratch::new();
    let steep = |vars: &Vars| {
        let model = model(vars)?;
        Ok(move |batch: &MicroBatch| Ok(model.loss(batch)?.weighted(4.0)))
    };
    let train = |recipe| counting(40).batch(12).train(steep, recipe).micro_batches(3);
    let half = weights_after(train(clamped()).precision(Precision::F16).out(scratch.path("run")), 1);
    assert!(
        scratch.lines("run/steps.jsonl")[0]["loss_scale"].as_f64().unwrap() < 65536.0,
        "no step has overflowed"
    );
    let full = weights_after(train(clamped()), 1);
    full.iter().for_each(|(name, expected)| assert_close(&half[name], expected, 5e-6, name));
}

#[test]
fn a_stage_that_cannot_work_is_named() {
    let fails = |recipe: Recipe, parts| assert_says(run(train(recipe), 2).unwrap_err(), parts);
    let sgd = || Recipe::new(Sgd::new(0.1));
    fails(sgd().gradient_stage("a", "nothing", |_, _| Ok(())), &["no parameter matches \"nothing\""]);
    fails(
        sgd().gradient_stage("a", "*", |_, _| Ok(())).after_update("a", "*", |_, _| Ok(())),
        &["two stages are called \"a\""],
    );
    fails(
        sgd().after_update("a", "output.weight", |one, _| {
            one.values = one.values.tr();
            Ok(())
        }),
        &["the stage \"a\"", "[9000, 1]", "step 0"],
    );
    fails(sgd().micro_batch_stage("a", |_, _| panic!("on purpose")), &["the stage \"a\"", "on purpose"]);
    fails(
        sgd().gradient_stage("a", "output.bias", |one, _| {
            one.values /= 0.0;
            Ok(())
        }),
        &["the gradient of \"output.bias\""],
    );
    fails(sgd().log_norms(0), &["--log-norms"]);
    let unfixed = counting(40).train(model, sgd().micro_batch_stage("a", |_, _| Ok(())));
    assert_warns(
        &run(unfixed, 2).unwrap(),
        &["depends on the number of workers", "each micro-batch's gradient"],
    );
}

#[test]
fn all_gather_has_the_batch_in_order_and_a_step_has_one_generator() {
    let draws = Arc::new(Mutex::new(BTreeSet::new()));
    let shared = draws.clone();
    let model = move |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(1.0));
        let draws = shared.clone();
        Ok(move |batch: &MicroBatch| {
            let own = batch.classes("value", 100)?;
            let all = batch.all_gather(&own)?;
            assert_eq!(all.size(), [batch.batch_rows() as i64]);
            assert_eq!(all.narrow(0, batch.offset() as i64, batch.len() as i64), own);
            let all = Vec::<i64>::try_from(all).unwrap();
            draws.lock().unwrap().insert((batch.step(), batch.step_rng("a").bits(), all));
            Loss::global(&weight)
        })
    };
    for workers in [1, 4] {
        run(counting(23).batch(10).train(model.clone(), Sgd::new(0.1)), workers).unwrap();
    }
    let draws = draws.lock().unwrap();
    assert_eq!((draws.len(), draws.iter().map(|(_, bits, _)| bits).collect::<BTreeSet<_>>().len()), (3, 3));

    let ragged = |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(1.0));
        Ok(move |batch: &MicroBatch| {
            let _ = batch.all_gather(&Tensor::zeros(
                [batch.len() as i64, 1 + batch.offset() as i64],
                (Kind::Float, Device::Cpu),
            ))?;
            Loss::global(&weight)
        })
    };
    let error = run(counting(4).train(ragged, Sgd::new(0.1)), 2).unwrap_err();
    assert_says(
        error,
        &[
            "micro-batch 0 is at all-gather 0 (Float of [2, 1]), but micro-batch 1 is at all-gather 0 (Float of [2, 3])",
        ],
    );
}

#[test]
fn a_gan_alternates_between_two_optimizers() {
    // The real values are near 3, the generator shifts noise, and the discriminator is a line.
    let gan = |vars: &Vars| {
        let shift = (vars / "generator").parameter("shift", &[1], Init::Constant(0.0));
        let line = (vars / "discriminator").parameter("line", &[2], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| {
            let noise: Vec<_> = batch.rngs("noise").map(|mut rng| rng.normal() as f32).collect();
            let fake = Tensor::from_slice(&noise) + &shift;
            let real = batch.floats("value", 1)?.view([-1]).sin() + 3.0;
            let logits = |values: &Tensor, line: &Tensor| (values - 3.0) * line.get(0) + line.get(1);
            let terms = match batch.step() % 2 {
                0 => (-logits(&real, &line)).softplus() + logits(&fake.detach(), &line).softplus(),
                _ => (-logits(&fake, &line.detach())).softplus(),
            };
            Loss::per_row(&terms)
        })
    };
    let after = |steps, workers| {
        let recipe =
            Recipe::new(Sgd::new(0.1).momentum(0.5)).group("discriminator.*", Sgd::new(0.3), Constant);
        let trainer = counting(400).batch(40).train(gan, recipe).micro_batches(3).epochs(40);
        run(trainer.max_steps(steps), workers).unwrap().weights.tensors().unwrap()
    };
    let [second, third, fourth] = [2, 3, 4].map(|steps| after(steps, 2));
    let changed = |before: &BTreeMap<String, Tensor>, after: &BTreeMap<String, Tensor>| {
        before.keys().filter(|name| before[*name] != after[*name]).cloned().collect::<Vec<_>>()
    };
    assert_eq!(changed(&second, &third), ["discriminator.line"]);
    assert_eq!(changed(&third, &fourth), ["generator.shift"]);
    let last = after(400, 1);
    assert_eq!(last, after(400, 3));
    assert_close(&last["generator.shift"], &Tensor::from_slice(&[3.0_f32]), 0.2, "the shift");
}

#[test]
fn a_change_through_data_counts_and_a_name_gets_the_mean_of_all_stages() {
    let recipe = Recipe::new(Sgd::new(0.1))
        .micro_batch_stage("ones", |_, context| {
            context.log("value", 1.0);
            Ok(())
        })
        .after_update("clamp", "hidden.weight", |weights, context| {
            let _ = weights.values.data().clamp_(-0.125, 0.125);
            context.log("value", 5.0);
            Ok(())
        });
    let scratch = Scratch::new();
    let after = weights_after(train(recipe).out(scratch.path("run")), 1);
    assert_eq!(after["hidden.weight"].abs().max().double_value(&[]), 0.125);
    assert_eq!(scratch.lines("run/steps.jsonl")[0]["scalars"]["value"], 2.0);
}
