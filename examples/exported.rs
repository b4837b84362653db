//! Trains a PyTorch module as it is, with its dropout and BatchNorm, to the same bytes on any number of workers.
//!
//! ```sh
//! .venv/bin/python examples/export_module.py network
//! cargo run --release --example exported -- network -w 2 --out runs/exported
//! ```

use std::path::{Path, PathBuf};

use clap::Parser;
use epochflow::metrics::Accuracy;
use epochflow::nn::Exported;
use epochflow::prelude::*;

#[derive(Parser)]
struct Arguments {
    /// An exported module from images of [rows, 1, 28, 28] to logits of [rows, 10]
    network: PathBuf,

    #[command(flatten)]
    flags: Flags,
}

fn classifier(vars: &Vars, folder: &Path) -> Result<impl Model + use<>> {
    let network = Exported::load(vars, folder)?;
    let accuracy = vars.metric("accuracy", Accuracy);
    Ok(move |batch: &MicroBatch| {
        let images = batch.floats("image", 784)?.view([-1, 1, 28, 28]) / 255.0;
        let logits = network.forward(&images, batch)?;
        let labels = batch.classes("label", 10)?;
        accuracy.update(&logits, &labels, batch)?;
        Loss::cross_entropy(&logits, &labels)
    })
}

fn main() {
    let Arguments { network, flags } = Arguments::parse();
    let recipe = Recipe::new(Adam::adamw(1e-3, 0.05)).no_decay("*.bias");
    let trainer = Pipeline::read("pipelines/data/*.parquet")
        .batch(100)
        .train(move |vars| classifier(vars, &network), recipe)
        .micro_batches(4)
        .epochs(2)
        .validation_split(0.1);
    trainer.run(flags).unwrap_or_else(|error| error.exit());
}
