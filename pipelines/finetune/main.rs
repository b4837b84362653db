//! Fine-tunes a Hugging Face model that `epochflow import` has prepared, and saves it for `from_pretrained`.

mod arguments;
#[path = "../augmentation.rs"]
mod augmentation;
mod job;
mod label_column;
mod labels;
mod language_model;
mod lora;
mod tasks;

use std::sync::Arc;

use arguments::Arguments;
use clap::Parser;
use epochflow::prelude::*;
use job::{EPOCHS, Job};

fn run(arguments: Arguments) -> Result<()> {
    let job = Arc::new(Job::new(&arguments)?);
    let for_model = job.clone();
    let trainer = job
        .pipeline(&arguments)?
        .train(move |vars| tasks::model(vars, &for_model), job.recipe(&arguments))
        .epochs(EPOCHS)
        .setting("--input", job.input.join(","));
    let flags = arguments.flags;
    // A language model predicts without packing, and so by other defaults than it trains with.
    let trainer = match flags.predict && job.label.is_none() {
        true => trainer,
        false => trainer.setting("--max-length", format!("{} ({:?})", job.max_length, job.too_long)),
    };
    let trainer = match job.takes_images() && flags.trains() {
        true => trainer.setting("the augmentation", format!("{:?}", job.augmentation)),
        false => trainer,
    };
    let trainer = job.label.iter().fold(trainer, |trainer, label| trainer.setting("--label", label));
    trainer.run(flags).map(drop)
}

fn main() {
    run(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
