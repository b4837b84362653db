//! A classifier to start from. `epochflow new` makes a crate of it, with generated points to train on.

use clap::Parser;
use epochflow::metrics::Accuracy;
use epochflow::prelude::*;

/// `--train` takes other files.
const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/data");
const CLASSES: i64 = 3;

/// Learns which spiral a point lies on.
#[derive(Parser)]
struct Arguments {
    /// The units of the hidden layer
    #[arg(long, value_name = "N", default_value_t = 64)]
    hidden: i64,

    #[command(flatten)]
    flags: Flags,
}

/// Declares the parameters, and returns the function from a micro-batch to its loss.
fn model(vars: &Vars, units: i64) -> Result<impl Model + use<>> {
    let hidden = Dense::new(vars / "hidden", 2, units)?;
    let output = Dense::new(vars / "output", units, CLASSES)?;
    let accuracy = vars.metric("accuracy", Accuracy);
    Ok(move |batch: &MicroBatch| {
        let logits = output.forward(&hidden.forward(&batch.floats("x, y", 2)?)?.relu())?;
        let labels = batch.classes("label", CLASSES)?;
        accuracy.update(&logits, &labels, batch)?;
        Loss::cross_entropy(&logits, &labels)
    })
}

fn train(Arguments { hidden, flags }: Arguments) -> Result<()> {
    Pipeline::read(DATA)
        .batch(64)
        .train(move |vars| model(vars, hidden), Adam::new(0.02))
        .epochs(10)
        .validation_split(0.1)
        .setting("--hidden", hidden)
        .run(flags)?;
    Ok(())
}

fn main() {
    // The exit status tells a launcher whether a restart can help.
    train(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
