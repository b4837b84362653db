//! Fine-tunes a network from PyTorch with a new head, in two phases: the head alone, and then every layer.
//!
//! ```sh
//! .venv/bin/python examples/export_backbone.py backbone.pt
//! cargo run --release --example fine_tune -- backbone.pt -w 2 --out runs/tuned
//! ```

use std::path::{Path, PathBuf};

use clap::Parser;
use epochflow::callbacks::{EarlyStopping, Goal};
use epochflow::metrics::Accuracy;
use epochflow::nn::TorchScript;
use epochflow::optim::schedule::Constant;
use epochflow::prelude::*;

#[derive(Parser)]
struct Arguments {
    /// A TorchScript module from images of [rows, 1, 28, 28] to features of [rows, 64]
    backbone: PathBuf,

    #[command(flatten)]
    flags: Flags,
}

fn classifier(vars: &Vars, backbone: &Path) -> Result<impl Model + use<>> {
    let backbone = TorchScript::load(vars / "backbone", backbone)?;
    let head = Dense::new(vars / "head", 64, 10)?;
    let accuracy = vars.metric("accuracy", Accuracy);
    Ok(move |batch: &MicroBatch| {
        let images = batch.floats("image", 784)?.view([-1, 1, 28, 28]) / 255.0;
        let logits = head.forward(&backbone.forward(&images, batch)?)?;
        let labels = batch.classes("label", 10)?;
        accuracy.update(&logits, &labels, batch)?;
        Loss::cross_entropy(&logits, &labels)
    })
}

fn train(Arguments { backbone, flags }: Arguments) -> Result<()> {
    let images = || Pipeline::read("pipelines/data/*.parquet").batch(100);
    images()
        .train(move |vars| classifier(vars, &backbone), Recipe::new(Adam::new(1e-2)).freeze("backbone.*"))
        .steps(50)
        .validation_split(0.1)
        .then(images(), Recipe::new(Adam::new(3e-3)).group("backbone.*", Adam::new(1e-3), Constant))
        .epochs(10)
        .validation_split(0.1)
        .callback(EarlyStopping::new(Goal::highest("accuracy"), 2))
        .run(flags)?;
    Ok(())
}

fn main() {
    train(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
