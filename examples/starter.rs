//! A classifier to start from. `epochflow new` makes a crate of it, with generated points to train on.

use clap::Parser;
use epochflow::metrics::Accuracy;
use epochflow::nn::Meter;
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

struct Classifier {
    hidden: Dense,
    output: Dense,
    accuracy: Meter,
}

impl Classifier {
    /// Declares the parameters and the metric.
    fn new(vars: &Vars, units: i64) -> Result<Self> {
        Ok(Self {
            hidden: Dense::new(vars / "hidden", 2, units)?,
            output: Dense::new(vars / "output", units, CLASSES)?,
            accuracy: vars.metric("accuracy", Accuracy),
        })
    }

    fn logits(&self, batch: &MicroBatch) -> Result<Tensor> {
        self.output.forward(&self.hidden.forward(&batch.floats("x, y", 2)?)?.relu())
    }
}

impl Model for Classifier {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        let logits = self.logits(batch)?;
        let labels = batch.classes("label", CLASSES)?;
        self.accuracy.update(&logits, &labels, batch)?;
        Loss::cross_entropy(&logits, &labels)
    }

    /// `--predict` writes these columns.
    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        let logits = self.logits(batch)?;
        Predictions::new()
            .tensor("prediction", &logits.argmax(1, false))?
            .tensor("probabilities", &logits.softmax(1, None))
    }
}

fn train(Arguments { hidden, flags }: Arguments) -> Result<()> {
    Pipeline::read(DATA)
        .batch(64)
        .train(move |vars| Classifier::new(vars, hidden), Adam::new(0.02))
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
