//! Reads documents into packed tensors for a model that costs nothing, and prints the seconds to the end.

use std::path::PathBuf;
use std::time::Instant;

use clap::Parser;
use epochflow::data::{Mixture, Packing, StoppingStrategy, Tokenizer};
use epochflow::prelude::*;

#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value = "text")]
    input: String,
    #[arg(long)]
    tokenizer: Option<PathBuf>,
    #[arg(long, default_value_t = 1024)]
    context: u64,
    /// Sources in place of --train, each as PATH=WEIGHT
    #[arg(long, num_args = 1..)]
    mix: Vec<String>,
    #[arg(long, value_enum, default_value_t)]
    stopping_strategy: StoppingStrategy,
    #[arg(long)]
    best_fit: bool,
    #[command(flatten)]
    flags: Flags,
}

fn tensors_only(vars: &Vars) -> Result<impl Model + use<>> {
    let weight = vars.parameter("weight", &[], Init::Constant(0.0));
    Ok(move |batch: &MicroBatch| batch.packed().and_then(|_| Loss::global(&weight)))
}

fn run(
    Arguments { input, tokenizer, context, mix, stopping_strategy, best_fit, flags }: Arguments,
) -> Result<()> {
    let mut mixture = Mixture::by_tokens().stopping_strategy(stopping_strategy);
    for (path, weight) in mix.iter().filter_map(|source| source.rsplit_once('=')) {
        mixture = mixture.source(path, path, weight.parse().map_err(Error::user)?);
    }
    let mut pipeline = Pipeline::read(Source::from(mixture).documents(&input));
    let mut packing = Packing::new(&input, context, 0);
    if let Some(tokenizer) = tokenizer {
        pipeline = pipeline.tokenize(&Tokenizer::load(tokenizer)?.without_special_tokens(), [input]);
        packing = Packing::new("input_ids", context, 0);
    }
    let packing = if best_fit { packing.best_fit() } else { packing };
    pipeline.pack(packing).batch(64).train(tensors_only, Sgd::new(0.0)).run(flags).map(drop)
}

fn main() {
    let started = Instant::now();
    run(Arguments::parse()).unwrap_or_else(|error| error.exit());
    println!("{}", started.elapsed().as_secs_f64());
}
