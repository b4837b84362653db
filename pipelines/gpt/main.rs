//! Pretrains a GPT on raw text or on token files. The defaults are nanoGPT's recipe for a CPU.

mod generated;
mod model;
mod sample;
mod vocabulary;

use clap::{Parser, ValueEnum};
use epochflow::data::{Mixture, StoppingStrategy};
use epochflow::optim::Muon;
use epochflow::optim::schedule::Decay;
use epochflow::prelude::*;
use model::{Gpt, Shape};
use sample::Sample;
use vocabulary::{Tokens, Vocabulary};

const STEPS: u64 = 2000;
const GENERATED_STEPS: u64 = 200;
/// The warmup takes this part of the run, up to 100 steps.
const WARMUP: f64 = 0.05;

/// Trains a GPT on text files, tables of documents or .bin files of tokens. With no data, on generated stories.
///
/// Defaults: 2,000 steps (200 on the stories) of 12 sequences, AdamW at 0.001 with a decay of 0.1, a warmup and then a
/// cosine fall to a tenth, and clipping at 1.
#[derive(Parser)]
#[command(name = "gpt", version)]
struct Arguments {
    /// The column of documents in a table
    #[arg(long, value_name = "COLUMN", default_value = "text")]
    input: String,

    /// In place of --train: sources, and their shares of the tokens
    #[arg(long, value_name = "PATH=WEIGHT", num_args = 1.., value_parser = weighted, conflicts_with = "train")]
    mix: Vec<(String, f64)>,

    /// What happens when a source of --mix runs out
    #[arg(long, value_enum, value_name = "STRATEGY", default_value_t, requires = "mix")]
    stopping_strategy: StoppingStrategy,

    #[command(flatten)]
    tokens: Tokens,

    #[command(flatten)]
    shape: Shape,

    /// Muon takes the blocks' matrices, and leaves the rest to AdamW
    #[arg(long, value_enum, default_value = "adamw")]
    optimizer: Algorithm,

    /// Muon's rate, by default 0.02; --lr sets AdamW's
    #[arg(long, value_name = "X")]
    muon_lr: Option<f64>,

    /// Also evaluate and save a moving average of the weights, such as 0.99
    #[arg(long, value_name = "DECAY")]
    ema: Option<f64>,

    /// Compute each block's activations again in the backward pass, to save memory
    #[arg(long)]
    recompute: bool,

    /// Print a continuation of this text after each evaluation
    #[arg(long, value_name = "PROMPT")]
    sample: Option<String>,

    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Algorithm {
    Adamw,
    Muon,
}

fn weighted(text: &str) -> Result<(String, f64), &'static str> {
    let parsed =
        text.rsplit_once('=').and_then(|(path, weight)| Some((path.to_owned(), weight.parse().ok()?)));
    parsed.ok_or("write PATH=WEIGHT, as in books=0.3")
}

impl Arguments {
    fn has_data(&self) -> bool {
        !self.flags.train.is_empty() || !self.mix.is_empty()
    }

    fn documents(&self) -> Result<Source> {
        let mixture = Mixture::by_tokens().stopping_strategy(self.stopping_strategy);
        let source = match &self.mix[..] {
            [] => generated::stories(&self.input, 1000, 0)?,
            mix => {
                mix.iter().fold(mixture, |mixture, (path, weight)| mixture.source(path, path, *weight)).into()
            }
        };
        Ok(source.documents(&self.input))
    }

    fn recipe(&self, steps: u64) -> Recipe {
        let steps = self.flags.steps.unwrap_or(steps).max(1);
        let [end, warmup] = match self.flags.epochs {
            Some(epochs) => [1.0, WARMUP].map(|part| Length::Epochs(part * epochs.max(1) as f64)),
            None => [steps, ((WARMUP * steps as f64) as u64).min(100)].map(Length::Steps),
        };
        let schedule = Decay::cosine(end).warmup(warmup).floor(0.1);
        let adamw = Recipe::new(Adam::adamw(1e-3, 0.1).betas(0.9, 0.99)).schedule(schedule.clone());
        let mut recipe = adamw.no_decay("*.bias").no_decay("*.ln_*").clip_norm(1.0);
        if self.optimizer == Algorithm::Muon {
            recipe = recipe.group("*.c_*.weight", Muon::new(self.muon_lr.unwrap_or(0.02)), schedule);
        }
        self.ema.into_iter().fold(recipe, Recipe::ema)
    }
}

fn run(arguments: Arguments) -> Result<()> {
    let Arguments { shape, recompute, .. } = arguments;
    let vocabulary = Vocabulary::new(&arguments.tokens)?;
    if arguments.sample.is_some() && !arguments.flags.trains() {
        return Err(Error::user(
            "--sample follows the evaluations of a run; for a finished model, give its --init-weights and --steps 0",
        ));
    }
    if arguments.muon_lr.is_some() && arguments.optimizer != Algorithm::Muon {
        return Err(Error::user("--muon-lr is Muon's rate; give --optimizer muon too"));
    }
    let size = vocabulary.size;
    let steps = if arguments.has_data() { STEPS } else { GENERATED_STEPS };
    let documents = Pipeline::read(arguments.documents()?);
    let mut trainer = vocabulary
        .sequences(documents, &arguments.input, shape.context)
        .batch(12)
        .train(move |vars| Gpt::new(vars, shape, size, recompute), arguments.recipe(steps))
        .steps(steps)
        .setting("the model", shape)
        .setting("the vocabulary", &vocabulary);
    if arguments.flags.trains() {
        trainer = trainer.setting("--dropout", shape.dropout);
    }
    // A saved model may have trained on anything, so its evaluation must name its data.
    if !arguments.has_data() && arguments.flags.trains() {
        trainer = trainer.eval_on(generated::stories(&arguments.input, 100, 1)?);
    }
    if let Some(prompt) = &arguments.sample {
        let prompt = vocabulary.encode(prompt)?;
        trainer = trainer.callback(Sample { prompt, vocabulary, context: shape.context as usize });
    }
    trainer.run(arguments.flags).map(drop)
}

fn main() {
    run(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
