//! Features that were built apart, drawn together from a seed. Each draw keeps the promises, or is refused by name.
//!
//! `EPOCHFLOW_COMBINATIONS=N` draws N of each kind. Each draw is printed, so a failure names its own.

use std::collections::BTreeSet;
use std::fs;
use std::thread;

use epochflow::arrow::array::AsArray;
use epochflow::arrow::datatypes::Float32Type;
use epochflow::data::{Mixture, Sampler};
use epochflow::nn::Pretrained;
use epochflow::operators::{Flow, ProcessByKey, SampleStream};
use epochflow::optim::Muon;
use epochflow::optim::schedule::Constant;
use epochflow::prelude::*;
use epochflow::tch::Kind;
use epochflow::timely::dataflow::operators::vec::Map;
use epochflow::{DeviceKind, Precision, Rng, Trainer, WireFormat};
use serde_json::{Value, json};

use crate::gpu::is_copy_on_simulated_gpus;
use crate::processes::{Scratch, hugging_face};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Feature {
    Mixing,
    Sampling,
    State,
    Ema,
    Wire,
    Stages,
    WholeOptimizer,
    Phases,
    Evaluation,
    Lora,
    ShardedTables,
    Join,
    /// Any joined table is divided among the workers.
    DividedJoin,
    FeedbackColumn,
    FeedbackSampler,
}
use Feature::*;

const SHARED: [Feature; 9] = [Mixing, Sampling, State, Ema, Wire, Stages, WholeOptimizer, Phases, Evaluation];
/// Each is a number of processes, and the workers in each.
const CLUSTERS: [(usize, usize); 4] = [(1, 3), (2, 1), (2, 2), (3, 1)];
const ROWS: [u64; 2] = [60, 36];
const HELD_OUT: u64 = 21;

#[derive(Clone, Debug)]
struct Draw {
    /// An imported language model on packed text, or else a model with an embedding table.
    is_imported: bool,
    features: BTreeSet<Feature>,
    precision: Precision,
    device: DeviceKind,
}

impl Draw {
    /// The first of a kind has the features that users will combine most.
    fn new(is_imported: bool, device: DeviceKind, number: u64, rng: &mut Rng) -> Self {
        let (own, first): (&[_], &[_]) = match is_imported {
            true => (&[Lora], &[Mixing, Ema, Wire, Phases, Evaluation]),
            false => (
                &[ShardedTables, Join, DividedJoin, FeedbackColumn, FeedbackSampler],
                &[ShardedTables, Join, FeedbackSampler, Wire, Phases, Evaluation],
            ),
        };
        // Features that some draws refuse are rarer, so that most draws train.
        let is_drawn = |feature: &Feature| match feature {
            Sampling | FeedbackSampler => rng.below(4) == 0,
            Wire if device == DeviceKind::Cuda => rng.below(8) == 0,
            _ => rng.below(2) == 0,
        };
        let features = match number {
            0 => first.iter().copied().filter(|&one| one != Wire || device == DeviceKind::Cpu).collect(),
            _ => SHARED.iter().chain(own).copied().filter(is_drawn).collect(),
        };
        let precision =
            [Precision::F32, Precision::F32, Precision::Bf16, Precision::F16][rng.below(4) as usize];
        Self { is_imported, features, precision, device }
    }

    fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    /// Returns the words of each refusal that applies.
    fn refusals(&self) -> Vec<[&'static str; 2]> {
        let rules = [
            (self.has(Mixing) && (self.has(Sampling) || self.has(FeedbackSampler)), ["sampler", "mixture"]),
            (self.has(Wire) && self.device == DeviceKind::Cuda, ["--wire bf16", "--device cuda"]),
        ];
        rules.into_iter().filter_map(|(applies, words)| applies.then_some(words)).collect()
    }

    fn pipeline(&self, scratch: &Scratch, pretrained: Option<&Pretrained>) -> Pipeline {
        let [first, second] = ["0.jsonl", "1.jsonl"].map(|name| scratch.path(name));
        let mixture = if self.is_imported { Mixture::by_tokens() } else { Mixture::by_rows() };
        let source = match self.has(Mixing) {
            true => mixture.source("first", first, 2.0).source("second", second, 1.0).into(),
            false => Source::files([first, second]),
        };
        let mut pipeline = Pipeline::read(source);
        if self.has(FeedbackSampler) {
            pipeline = pipeline.sampler(Sampler::by_feedback("loss"));
        } else if self.has(Sampling) {
            pipeline = pipeline.sampler(Sampler::by_column("weight"));
        }
        if self.has(State) {
            pipeline = pipeline.operator(at_most_four_of_an_item);
        }
        if self.has(FeedbackColumn) {
            pipeline = pipeline.feedback_column("loss").filter(|samples| {
                let losses = samples.column("loss")?.as_primitive::<Float32Type>();
                Ok(losses.iter().map(|loss| Some(loss.is_none_or(|loss| loss > 0.2))).collect())
            });
        }
        if self.has(Join) {
            let items = epochflow::data::Join::new(scratch.path("items.jsonl"), "item");
            pipeline = pipeline.join(if self.has(DividedJoin) { items.broadcast_bytes(0) } else { items });
        }
        if let Some(pretrained) = pretrained {
            pipeline = pipeline
                .tokenize(&pretrained.tokenizer().unwrap(), ["text"])
                .pack(pretrained.packing(32).unwrap());
        }
        pipeline.shuffle_buffer(30).batch(10)
    }

    fn recipe(&self) -> Recipe {
        let mut recipe = Recipe::new(Sgd::new(0.05).momentum(0.5)).clip_norm(1.0);
        if self.has(WholeOptimizer) {
            let matrices = if self.is_imported { "*.c_fc.weight" } else { "hidden.weight" };
            recipe = recipe.group(matrices, Muon::new(0.002), Constant);
        }
        if self.has(Stages) {
            recipe = recipe.log_norms(2).after_update("clamp", "*", |weights, _| {
                weights.values = weights.values.clamp(-1.0, 1.0);
                Ok(())
            });
        }
        if self.has(Ema) { recipe.ema(0.5) } else { recipe }
    }

    fn trainer(&self, scratch: &Scratch) -> Trainer {
        let pretrained = self.is_imported.then(|| Pretrained::load(scratch.path("gpt2")).unwrap());
        let pipeline = || self.pipeline(scratch, pretrained.as_ref());
        let draw = self.clone();
        let imported = pretrained.clone();
        let model = move |vars: &Vars| match &imported {
            Some(pretrained) => language_model(vars, pretrained, draw.has(Lora)),
            None => table_model(vars, draw.has(Join)),
        };
        let mut trainer = pipeline().train(model, self.recipe()).epochs(2);
        if self.has(Phases) {
            trainer = trainer.then(pipeline(), self.recipe()).epochs(1);
        }
        if self.has(Evaluation) {
            trainer = trainer.eval_on(scratch.path("held-out.jsonl")).eval_every(Length::Steps(3));
        }
        if self.has(Wire) {
            trainer = trainer.wire_format(WireFormat::Bf16);
        }
        if self.has(ShardedTables) {
            trainer = trainer.shard_tables();
        }
        trainer.micro_batches(3).precision(self.precision).device(self.device).log_samples().quiet()
    }
}

fn at_most_four_of_an_item<'scope>(
    blocks: SampleStream<'scope>,
    flow: &Flow<'scope>,
) -> SampleStream<'scope> {
    if !flow.is_training() {
        return blocks;
    }
    let counts = flow.state::<(u64, u64)>("counts");
    let ledger = flow.ledger();
    let items = |block: &Samples| Ok(block.hashes("item")?.into_iter().map(|key| (key, ())).collect());
    let is_kept = move |time @ (epoch, _), item, ()| {
        let count = counts.get(item).filter(|(last, _)| *last == epoch).map_or(0, |(_, count)| count);
        counts.insert(time, item, (epoch, count + 1));
        count < 4
    };
    blocks.process_by_key(flow, items, is_kept).map(move |(block, is_kept)| {
        let (kept, others) = block.split(&is_kept.into()).unwrap();
        ledger.dropped(&others);
        kept
    })
}

/// It trains on the loss that a function gives beside a number for each row, and predicts that number.
struct Scorer<F>(F);

impl<F: Fn(&MicroBatch) -> Result<(Loss, Tensor)> + Send + 'static> Model for Scorer<F> {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        Ok(self.0(batch)?.0)
    }

    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        Predictions::new().tensor("score", &self.0(batch)?.1.to_kind(Kind::Float))
    }
}

fn language_model(vars: &Vars, pretrained: &Pretrained, has_lora: bool) -> Result<Box<dyn Model>> {
    let model = pretrained.model(vars)?;
    let model = if has_lora {
        model.lora(vars, &epochflow::nn::LoraConfig::new(2).target_modules(["c_attn"]))?
    } else {
        model
    };
    Ok(Box::new(Scorer(move |batch: &MicroBatch| {
        let logits = model.logits(batch)?;
        let packed = batch.packed()?;
        Ok((
            Loss::masked_cross_entropy(&logits, &packed.labels, &packed.loss_mask)?,
            logits.select(1, 0).select(1, 7),
        ))
    })))
}

fn table_model(vars: &Vars, has_join: bool) -> Result<Box<dyn Model>> {
    let items = Embedding::new(vars / "items", 20, 4, Init::Normal(0.3))?;
    let hidden = Dense::new(vars / "hidden", 5, 6)?;
    let output = Dense::new(vars / "output", 6, 1)?;
    let norm = BatchNorm::new(vars / "norm", 6)?;
    let dropout = Dropout::new(vars / "dropout", 0.1)?;
    Ok(Box::new(Scorer(move |batch: &MicroBatch| {
        let number = batch.floats(if has_join { "price" } else { "weight" }, 1)?;
        let input = Tensor::cat(&[items.forward(&batch.tensor("item")?, batch)?, number], 1);
        let hidden = norm.forward(&hidden.forward(&input)?, batch)?.tanh();
        let guess = output.forward(&dropout.forward(&hidden, batch)?)?;
        let losses = (&guess - batch.floats("target", 1)?).square();
        batch.report("loss", &(&losses + 0.1))?;
        Ok((Loss::per_row(&losses)?, guess.squeeze_dim(1)))
    })))
}

fn write_data(scratch: &Scratch) {
    const WORDS: [&str; 5] = ["rain", "bread", "the", "ticket", "today,"];
    let lines = |rows: Vec<Value>| rows.iter().map(|row| format!("{row}\n")).collect::<String>();
    for (file, (name, count)) in
        [("0", ROWS[0]), ("1", ROWS[1]), ("held-out", HELD_OUT)].into_iter().enumerate()
    {
        let row = |row| {
            let mut rng = Rng::keyed(&[file as u64, row]);
            let words: Vec<_> = (0..2 + rng.below(12)).map(|_| WORDS[rng.below(5) as usize]).collect();
            json!({"text": words.join(" "), "item": rng.below(20), "weight": 0.5 + rng.uniform(), "target": rng.normal()})
        };
        scratch.write(&format!("{name}.jsonl"), lines((0..count).map(row).collect()));
    }
    scratch.write(
        "items.jsonl",
        lines((0..20).map(|item| json!({"item": item, "price": f64::from(item).sin()})).collect()),
    );
}

/// Runs a cluster, whose processes are threads, with the run directory `out`.
fn start(
    draw: &Draw,
    scratch: &Scratch,
    (processes, workers): (usize, usize),
    out: &str,
    set: impl Fn(&mut Flags),
) -> Result<()> {
    let addresses = free_addresses(processes);
    let process = |index| {
        let cluster = Cluster::workers(workers);
        let mut flags = Flags::from(if processes > 1 { cluster.process(index, &addresses) } else { cluster });
        flags.out = Some(scratch.path(out));
        set(&mut flags);
        let trainer = draw.trainer(scratch);
        thread::spawn(move || trainer.run(flags).map(drop))
    };
    let threads: Vec<_> = (0..processes).map(process).collect();
    in_time(|| {
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>().into_iter().collect()
    })
}

/// Returns whether it has trained.
fn check(draw: &Draw, scratch: &Scratch, rng: &mut Rng) -> bool {
    let [first, second, third] = [(); 3].map(|()| CLUSTERS[rng.below(4) as usize]);
    println!("{draw:?} on {first:?}, {second:?} and {third:?}");
    for run in ["whole", "resumed"] {
        let _ = fs::remove_dir_all(scratch.path(run));
    }
    if !draw.refusals().is_empty() {
        let error = start(draw, scratch, first, "whole", |_| {}).unwrap_err();
        let names = |words: &[&str; 2]| words.iter().all(|word| error.to_string().contains(word));
        assert!(error.exit_status() == 2 && draw.refusals().iter().any(names), "{error}");
        assert!(fs::read(scratch.path("whole/steps.jsonl")).unwrap_or_default().is_empty());
        return false;
    }
    start(draw, scratch, (1, 1), "whole", |_| {}).unwrap();
    let steps = scratch.lines("whole/steps.jsonl");
    let stop = 1 + rng.below(steps.len() as u64 - 1);
    start(draw, scratch, first, "resumed", |flags| flags.max_steps = Some(stop)).unwrap();
    start(draw, scratch, second, "resumed", |flags| flags.resume = true).unwrap();
    check_once(draw, scratch);
    check_same(draw, scratch);

    let predicted = [("whole", (1, 1)), ("resumed", third)].map(|(run, cluster)| {
        let predict = |flags: &mut Flags| {
            flags.predict = true;
            flags.eval = vec![scratch.path("held-out.jsonl")];
        };
        start(draw, scratch, cluster, run, predict).unwrap();
        Source::files([scratch.path(run).join("predictions")]).load().unwrap().tensor("score").unwrap()
    });
    assert_eq!(predicted[0].size(), predicted[1].size());
    assert!(draw.is_imported || predicted[0].size() == [HELD_OUT as i64]);
    assert!(draw.device == DeviceKind::Cuda || predicted[0] == predicted[1], "the predictions differ");
    true
}

/// The audit checks the sample log again. Where nothing changes the plan, the totals also follow from the files.
fn check_once(draw: &Draw, scratch: &Scratch) {
    scratch.tool("audit resumed").succeeded();
    let epochs = scratch.lines("resumed/epochs.jsonl");
    assert_eq!(epochs.len(), 2 + usize::from(draw.has(Phases)));
    if [Mixing, Sampling, State, FeedbackColumn, FeedbackSampler].into_iter().any(|feature| draw.has(feature))
    {
        return;
    }
    let (field, expected) = match draw.is_imported {
        true => {
            let tokenizer = Pretrained::load(scratch.path("gpt2")).unwrap().tokenizer().unwrap();
            let rows = ["0.jsonl", "1.jsonl"].into_iter().flat_map(|name| scratch.lines(name));
            (
                "tokens",
                rows.map(|row| 1 + tokenizer.encode(row["text"].as_str().unwrap()).unwrap().len() as u64)
                    .sum(),
            )
        }
        false => ("rows", ROWS.iter().sum::<u64>()),
    };
    assert!(epochs.iter().all(|epoch| epoch[field] == expected), "{epochs:?}");
}

fn check_same(draw: &Draw, scratch: &Scratch) {
    if draw.device == DeviceKind::Cpu {
        let files = [
            ("model.safetensors", true),
            ("steps.jsonl", true),
            ("ema.safetensors", draw.has(Ema)),
            ("eval.json", draw.has(Evaluation)),
            ("pretrained/model.safetensors", draw.is_imported),
        ];
        for (name, _) in files.into_iter().filter(|(_, is_written)| *is_written) {
            assert!(
                scratch.bytes(&format!("whole/{name}")) == scratch.bytes(&format!("resumed/{name}")),
                "{name} differs"
            );
        }
    }
    // On GPUs the sums round differently, and feedback lets that choose the rows of later epochs.
    let is_fixed = draw.device == DeviceKind::Cpu || !(draw.has(FeedbackColumn) || draw.has(FeedbackSampler));
    let [whole, resumed] = ["whole", "resumed"].map(|run| {
        let samples: Vec<_> =
            scratch.samples(run).into_iter().filter(|row| is_fixed || row[0] == 0).collect();
        let steps = scratch
            .lines(&format!("{run}/steps.jsonl"))
            .into_iter()
            .filter(|line| is_fixed || line["epoch"] == 0);
        (samples, Tensor::from_slice(&steps.map(|line| line["loss"].as_f64().unwrap()).collect::<Vec<_>>()))
    });
    assert_eq!(whole.0, resumed.0);
    assert_close(
        &resumed.1,
        &whole.1,
        if draw.precision == Precision::F32 { 1e-3 } else { 3e-2 },
        "the loss",
    );
}

fn check_draws(device: DeviceKind, usual: u64) {
    let count = std::env::var("EPOCHFLOW_COMBINATIONS").map_or(usual, |count| count.parse().unwrap());
    let scratch = Scratch::new();
    hugging_face("prepare", &scratch.path(""), &["gpt2"]);
    write_data(&scratch);
    for is_imported in [false, true] {
        let trains = |&number: &u64| {
            let mut rng = Rng::keyed(&[is_imported.into(), (device == DeviceKind::Cuda).into(), number]);
            check(&Draw::new(is_imported, device, number, &mut rng), &scratch, &mut rng)
        };
        assert!(2 * (0..count).filter(trains).count() as u64 >= count, "most draws are refused");
    }
}

#[test]
fn features_keep_the_promises_together() {
    check_draws(DeviceKind::Cpu, 12);
}

#[test]
fn features_keep_the_promises_together_on_gpus() {
    if is_copy_on_simulated_gpus() {
        check_draws(DeviceKind::Cuda, 6);
    }
}
