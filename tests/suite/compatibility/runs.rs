//! Runs and imported models of every format, from `tests/fixtures`, with the fields of their logs.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use epochflow::callbacks::{EarlyStopping, Goal};
use epochflow::data::{Fit, Join, Mixture, Packing, Sampler, StoppingStrategy};
use epochflow::metrics::Rmse;
use epochflow::operators::{Flow, ProcessByKey, SampleStream};
use epochflow::optim::schedule::Decay;
use epochflow::prelude::*;
use epochflow::timely::dataflow::operators::vec::Map;
use epochflow::{Trainer, WireFormat};
use serde_json::Value;

use crate::finetune::finetune;
use crate::processes::{Running, Scratch};
use crate::support::*;

/// The program that wrote `fixtures/format-1`: `whole` to its end, and `stopped` with `max_steps(10)`,
/// which is within an epoch and a window. It also wrote `format-2/stopped`, from the same data.
/// It has a part of each kind that a checkpoint holds. The data is generated.
pub fn trainer(data: &Path) -> Trainer {
    let model = |vars: &Vars| {
        let size = vars.fitted().vocabulary("city")?.size();
        let cities = Embedding::new(vars / "cities", size, 3, Init::Normal(0.5))?;
        let (hidden, norm) = (Dense::new(vars / "hidden", 2, 3)?, BatchNorm::new(vars / "norm", 3)?);
        let (dropout, output) = (Dropout::new(vars / "dropout", 0.2)?, Dense::new(vars / "output", 3, 1)?);
        let rmse = vars.metric("rmse", Rmse);
        Ok(move |batch: &MicroBatch| {
            let numbers = norm.forward(&hidden.forward(&batch.floats("x, y", 2)?)?.tanh(), batch)?;
            let both = numbers + cities.forward(&batch.tensor("city")?, batch)?;
            let (guess, price) =
                (output.forward(&dropout.forward(&both, batch)?)?, batch.floats("price", 1)?);
            rmse.update(&guess, &price, batch)?;
            Loss::mse(&guess, &price)
        })
    };
    let recipe = Recipe::new(Adam::new(0.05)).schedule(Decay::cosine(Length::Epochs(4.0))).clip_norm(1.0);
    let pipeline = Pipeline::read(data).fit(Fit::new().standardize("x, y").index("city"));
    let trainer = pipeline.shuffle_buffer(40).batch(8).train(model, recipe).epochs(3).seed(5);
    let trainer = trainer.validation_split(0.2).callback(EarlyStopping::new(Goal::lowest("rmse"), 5));
    trainer.micro_batches(2).keep_checkpoints(1).log_samples().resume()
}

/// Every field of `old` is in `new`. Numbers may differ as they do between processors, and what is measured freely.
#[track_caller]
fn assert_keeps(new: &Value, old: &Value, at: &str) {
    const MEASURED: [&str; 6] = ["seconds", "rows_per_s", "tokens_per_s", "rss_bytes", "time", "workers"];
    match old {
        Value::Object(fields) => fields.iter().for_each(|(name, old)| {
            assert_keeps(
                new.get(name).unwrap_or_else(|| panic!("{at} has lost {name}")),
                old,
                &format!("{at} {name}"),
            )
        }),
        Value::Array(workers) if at.ends_with(" workers") => assert_keeps(&new[0], &workers[0], at),
        Value::Array(items) => {
            assert_eq!(new.as_array().unwrap().len(), items.len(), "{at}");
            items.iter().enumerate().for_each(|(index, old)| assert_keeps(&new[index], old, at))
        }
        _ if at.split(' ').any(|name| MEASURED.contains(&name)) => assert!(new.is_number(), "{at}"),
        Value::Number(old) if old.is_f64() => {
            assert!((new.as_f64().unwrap() - old.as_f64().unwrap()).abs() < 1e-4, "{at}: {new} for {old}")
        }
        _ => assert_eq!(new, old, "{at}"),
    }
}

#[test]
fn a_run_of_each_format_resumes_to_the_end_that_it_had() {
    let scratch = Scratch::new();
    Running::start(Command::new("cp").arg("-R").arg(fixture("format-1/.")).arg(scratch.path("")))
        .wait()
        .succeeded();
    Running::start(Command::new("cp").arg("-R").arg(fixture("format-2/stopped")).arg(scratch.path("second")))
        .wait()
        .succeeded();
    for (name, format) in [("stopped", 1), ("second", 2)] {
        assert_eq!(
            scratch.json(&format!("{name}/checkpoints/step-000000000010/index.json"))["format"],
            format
        );
        assert!(!scratch.tool(&format!("audit {name}")).succeeded().stdout.contains("damaged"));
    }
    assert_says(scratch.tool("audit whole").succeeded().stdout, &["epoch 2"]);
    scratch.tool("report whole stopped").succeeded();

    let expected = Tensor::read_safetensors(scratch.path("whole/model.safetensors")).unwrap();
    for (name, epochs) in [("stopped", 2), ("second", 2), ("afresh", 3)] {
        let report = run(trainer(&scratch.path("data")).out(scratch.path(name)), 2).unwrap();
        assert_eq!(report.epochs.len(), epochs, "{name}");
        assert!(report.warnings.iter().all(|warning| warning.contains("--shuffle-buffer")), "{report:?}");
        assert_eq!(scratch.samples(name), scratch.samples("whole"), "{name}");
        for log in ["steps.jsonl", "epochs.jsonl", "evaluations.jsonl"] {
            let [new, old] = [name, "whole"].map(|run| Value::from(scratch.lines(&format!("{run}/{log}"))));
            assert_keeps(&new, &old, &format!("{name}/{log}"));
        }
        assert_keeps(&scratch.json(&format!("{name}/eval.json")), &scratch.json("whole/eval.json"), name);
        let found = report.weights.tensors().unwrap();
        expected.iter().for_each(|(name, tensor)| assert_close(&found[name], tensor, 1e-4, name));
    }
}

/// The program that wrote `format-2/text`. It has packing's leftovers, a mixture, an operator's state, a moving
/// average, named held-out sets and a stage's scalars.
fn text_trainer(data: &Path) -> Trainer {
    fn first_of_each<'scope>(blocks: SampleStream<'scope>, flow: &Flow<'scope>) -> SampleStream<'scope> {
        let (epochs, ledger) = (flow.state::<u64>("epochs"), flow.ledger());
        let texts = |block: &Samples| Ok(block.hashes("text")?.into_iter().map(|key| (key, ())).collect());
        let is_first = move |time @ (epoch, _), text, ()| epochs.insert(time, text, epoch) != Some(epoch);
        blocks.process_by_key(flow, texts, is_first).map(move |(block, is_first)| {
            let (kept, repeats) = block.split(&is_first.into()).unwrap();
            ledger.dropped(&repeats);
            kept
        })
    }
    let model = |vars: &Vars| {
        let embedding = Embedding::dense(vars / "embedding", 128, 2, Init::Normal(0.5))?;
        let output = Dense::tied(vars / "output", &embedding)?;
        Ok(move |batch: &MicroBatch| {
            let packed = batch.packed()?;
            output.masked_cross_entropy(
                &embedding.forward(&packed.input_ids, batch)?,
                &packed.labels,
                &packed.loss_mask,
            )
        })
    };
    let mixture = Mixture::by_tokens().stopping_strategy(StoppingStrategy::AllExhausted);
    let mixture = mixture.source("many", data.join("texts"), 3.0).source("few", data.join("few.csv"), 1.0);
    let pipeline =
        Pipeline::read(mixture).operator(first_of_each).pack(Packing::new("text", 16, 0).best_fit());
    let recipe = Recipe::new(Sgd::new(0.5).momentum(0.5)).ema(0.8).log_norms(2);
    let trainer = pipeline.shuffle_buffer(6).batch(2).train(model, recipe);
    trainer.eval_set("news", data.join("texts/1.csv")).epochs(2)
}

/// The program that wrote `format-2/feedback`. It has a sampler's values, a join, a sharded table and master weights.
/// Its losses and gradients are exact, so that no processor's rounding chooses other rows.
fn feedback_trainer(data: &Path) -> Trainer {
    let model = |vars: &Vars| {
        let table = Embedding::new(vars / "table", 8, 1, Init::Constant(0.0))?;
        let weight = vars.parameter("weight", &[1], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| {
            let price = batch.floats("price", 1)?;
            batch.report("weight", &(&price + batch.epoch() as f64))?;
            Loss::per_row(&((table.forward(&batch.tensor("item")?, batch)? + &weight) * price))
        })
    };
    let pipeline = Pipeline::read(data.join("texts")).sampler(Sampler::by_feedback("weight"));
    let pipeline = pipeline.join(Join::new(data.join("items.csv"), "item")).shuffle_buffer(16).batch(8);
    pipeline.train(model, Sgd::new(0.013)).wire_format(WireFormat::Bf16).shard_tables().epochs(3)
}

fn saving(trainer: Trainer, out: &Path) -> Trainer {
    trainer.seed(5).micro_batches(2).keep_checkpoints(1).log_samples().out(out).resume()
}

#[test]
fn runs_with_packing_mixing_state_and_feedback_resume_to_the_ends_that_they_had() {
    let scratch = Scratch::new();
    scratch.copy(&fixture("format-2/."));
    // Each `stopped` run was stopped within its second epoch.
    for (name, trainer) in [("text", text_trainer as fn(&Path) -> Trainer), ("feedback", feedback_trainer)] {
        let file = |run: &str, file: &str| format!("{name}/{run}/{file}");
        scratch.tool(&format!("audit {name}/whole")).succeeded();
        scratch.tool(&format!("report {name}/whole {name}/stopped")).succeeded();
        for out in ["stopped", "afresh"] {
            let report =
                run(saving(trainer(&scratch.path("data")), &scratch.path(&file(out, ""))), 3).unwrap();
            assert_eq!(report.epochs[0].epoch, u64::from(out == "stopped"));
            let [new, old] = [out, "whole"].map(|run| file(run, ""));
            assert_eq!(
                (scratch.samples(&new), scratch.batches(&new)),
                (scratch.samples(&old), scratch.batches(&old))
            );
            let is_there = |name: &&str| scratch.path(&file("whole", name)).exists();
            for log in
                ["steps.jsonl", "epochs.jsonl", "evaluations.jsonl", "eval.json"].into_iter().filter(is_there)
            {
                let [new, old] = [out, "whole"].map(|run| match log {
                    "eval.json" => scratch.json(&file(run, log)),
                    _ => scratch.lines(&file(run, log)).into(),
                });
                assert_keeps(&new, &old, &file(out, log));
            }
            for weights in ["model.safetensors", "ema.safetensors"].into_iter().filter(is_there) {
                let [new, old] = [out, "whole"].map(|run| {
                    BTreeMap::from_iter(Tensor::read_safetensors(scratch.path(&file(run, weights))).unwrap())
                });
                old.iter().for_each(|(name, tensor)| assert_close(&new[name], tensor, 1e-4, name));
            }
        }
    }
}

/// `fixtures/imported-1` is the tiny BERT of `tests/tiny_models.py`, as `epochflow import` wrote it, with shorter paths
/// in its stack traces.
#[test]
fn an_imported_model_of_each_format_gives_the_loss_that_it_gave() {
    let scratch = Scratch::new();
    scratch.copy(&fixture("imported-1"));
    scratch.write("texts.csv", "text,label\nrain and wind,weather\nthe train,travel\nsoup,food\n");
    let flags = "--train texts.csv --eval texts.csv --lr 0.02 --epochs 8 --micro-batches 1";
    finetune(&scratch, &format!("--model imported-1 {flags} --out run")).succeeded();
    let steps = scratch.lines("run/steps.jsonl");
    for (step, field, expected) in
        [(0, "loss", 1.098623), (0, "gradient_norm", 0.002957), (3, "loss", 1.070779)]
    {
        let found = steps[step][field].as_f64().unwrap();
        assert!((found / expected - 1.0).abs() < 1e-3, "step {step} has the {field} {found}");
    }
    assert_eq!(scratch.json("run/pretrained/config.json")["id2label"]["2"], "weather");
}
