//! Trains one parameter of a chosen size with a model that costs next to nothing, so that a step is
//! the framework and the allreduce. The gradient is written once, and SGD adds it to the weights.

use std::sync::Arc;

use clap::Parser;
use epochflow::arrow::array::{ArrayRef, RecordBatch, UInt8Array};
use epochflow::prelude::*;

#[derive(Parser)]
struct Arguments {
    /// The size of the parameter
    #[arg(long)]
    bytes: i64,

    /// The steps in an epoch
    #[arg(long)]
    batches: usize,

    /// Use Adam, and 32 parameters that are so large together
    #[arg(long)]
    adam: bool,

    #[command(flatten)]
    flags: Flags,
}

const BATCH: usize = 64;

fn run(Arguments { bytes, batches, adam, flags }: Arguments) -> Result<()> {
    let model = move |vars: &Vars| {
        let count = if adam { 32 } else { 1 };
        let weights: Vec<_> = (0..count)
            .map(|at| vars.parameter(&format!("weight{at}"), &[bytes / 4 / count], Init::Constant(0.0)))
            .collect();
        Ok(move |_: &MicroBatch| {
            Loss::global(&weights[1..].iter().fold(weights[0].get(0), |sum, weight| sum + weight.get(0)))
        })
    };
    let rows = RecordBatch::try_from_iter([(
        "value",
        Arc::new(UInt8Array::from(vec![0; batches * BATCH])) as ArrayRef,
    )])?;
    Pipeline::read(Source::batches([rows]))
        .batch(BATCH as u64)
        .train(model, if adam { Recipe::new(Adam::new(1e-3)) } else { Recipe::new(Sgd::new(1e-3)) })
        .run(flags)
        .map(drop)
}

fn main() {
    run(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
