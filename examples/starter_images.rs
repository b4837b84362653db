//! An image classifier to start from. `epochflow new --template images` makes a crate of it, with generated shapes.

use std::sync::Arc;

use clap::Parser;
use epochflow::arrow::array::StringArray;
use epochflow::data::Pixels;
use epochflow::metrics::Accuracy;
use epochflow::nn::{AdaptiveAvgPool2d, Conv2d, Meter, Normalize};
use epochflow::optim::schedule::Decay;
use epochflow::prelude::*;

/// `--train` takes another folder, which has a folder of images for each class.
const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/data");
const EPOCHS: u64 = 8;
const CHANNELS: [i64; 4] = [3, 16, 32, 64];

/// Learns the class of an image.
#[derive(Parser)]
struct Arguments {
    /// The height and the width that images are scaled to
    #[arg(long, value_name = "PIXELS", default_value_t = 32)]
    side: u32,

    #[command(flatten)]
    flags: Flags,
}

struct Classifier {
    /// The name of each class, which is that of its folder.
    names: Vec<String>,
    normalize: Normalize,
    blocks: Vec<(Conv2d, BatchNorm)>,
    output: Dense,
    accuracy: Meter,
}

impl Classifier {
    /// Declares the parameters and the metric.
    fn new(vars: &Vars) -> Result<Self> {
        let names = vars.fitted().classes().to_vec();
        if names.len() < 2 {
            return Err(Error::user(
                "give a named folder of images for each class, or set `names` in src/main.rs",
            ));
        }
        let normalize = Normalize::imagenet(vars)?;
        let mut blocks = Vec::new();
        for (at, channels) in CHANNELS.windows(2).enumerate() {
            let convolution =
                Conv2d::builder(channels[0], channels[1], 3).stride(2).padding(1).without_bias();
            let convolution = convolution.build(vars / "conv" / at)?;
            // This BatchNorm uses the whole batch's statistics, so the number of workers does not change the model.
            blocks.push((convolution, BatchNorm::new(vars / "norm" / at, channels[1])?));
        }
        let output = Dense::new(vars / "output", CHANNELS[3], names.len() as i64)?;
        Ok(Self { names, normalize, blocks, output, accuracy: vars.metric("accuracy", Accuracy) })
    }

    fn logits(&self, batch: &MicroBatch) -> Result<Tensor> {
        let mut x = self.normalize.forward(&batch.tensor("image")?)?;
        for (convolution, norm) in &self.blocks {
            x = norm.forward(&convolution.forward(&x)?, batch)?.relu();
        }
        self.output.forward(&AdaptiveAvgPool2d::new(1).forward(&x)?.flatten(1, 3))
    }
}

impl Model for Classifier {
    fn loss(&self, batch: &MicroBatch) -> Result<Loss> {
        let logits = self.logits(batch)?;
        let labels = batch.classes("label", self.names.len() as i64)?;
        self.accuracy.update(&logits, &labels, batch)?;
        Loss::cross_entropy(&logits, &labels)
    }

    /// `--predict` writes these columns.
    fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
        let logits = self.logits(batch)?;
        let classes = Vec::<i64>::try_from(logits.argmax(1, false))?;
        let names = StringArray::from_iter_values(classes.iter().map(|&class| &self.names[class as usize]));
        Predictions::new()
            .column("prediction", Arc::new(names))
            .tensor("probabilities", &logits.softmax(1, None))
    }
}

fn train(Arguments { side, flags }: Arguments) -> Result<()> {
    // The random transforms act only in training.
    let pixels = Pixels::rgb(side, side).random_resized_crop(0.7..=1.0).random_horizontal_flip();
    let end = flags.steps.map_or(Length::Epochs(flags.epochs.unwrap_or(EPOCHS) as f64), Length::Steps);
    Pipeline::read(DATA)
        .decode_images("image", pixels)
        .batch(32)
        .train(Classifier::new, Recipe::new(Adam::new(5e-3)).schedule(Decay::cosine(end)))
        .epochs(EPOCHS)
        .validation_split(0.1)
        .setting("--side", side)
        .run(flags)?;
    Ok(())
}

fn main() {
    // The exit status tells a launcher whether a restart can help.
    train(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
