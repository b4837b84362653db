//! An image classifier to start from. `epochflow new --template images` makes a crate of it, with generated shapes.

use clap::Parser;
use epochflow::data::Pixels;
use epochflow::metrics::Accuracy;
use epochflow::nn::{AdaptiveAvgPool2d, Conv2d, Normalize};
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

/// Declares the parameters, and returns the function from a micro-batch to its loss.
fn model(vars: &Vars) -> Result<impl Model + use<>> {
    let classes = vars.fitted().classes().len() as i64;
    if classes < 2 {
        return Err(Error::user(
            "give a named folder of images for each class, or set `classes` in src/main.rs",
        ));
    }
    let normalize = Normalize::imagenet(vars)?;
    let mut blocks = Vec::new();
    for (at, channels) in CHANNELS.windows(2).enumerate() {
        let convolution = Conv2d::builder(channels[0], channels[1], 3).stride(2).padding(1).without_bias();
        // This BatchNorm uses the whole batch's statistics, so the number of workers does not change the model.
        blocks
            .push((convolution.build(vars / "conv" / at)?, BatchNorm::new(vars / "norm" / at, channels[1])?));
    }
    let pool = AdaptiveAvgPool2d::new(1);
    let output = Dense::new(vars / "output", CHANNELS[3], classes)?;
    let accuracy = vars.metric("accuracy", Accuracy);
    Ok(move |batch: &MicroBatch| {
        let mut x = normalize.forward(&batch.tensor("image")?)?;
        for (convolution, norm) in &blocks {
            x = norm.forward(&convolution.forward(&x)?, batch)?.relu();
        }
        let logits = output.forward(&pool.forward(&x)?.flatten(1, 3))?;
        let labels = batch.classes("label", classes)?;
        accuracy.update(&logits, &labels, batch)?;
        Loss::cross_entropy(&logits, &labels)
    })
}

fn train(Arguments { side, flags }: Arguments) -> Result<()> {
    // The random transforms act only in training.
    let pixels = Pixels::rgb(side, side).random_resized_crop(0.7..=1.0).random_horizontal_flip();
    let end = flags.steps.map_or(Length::Epochs(flags.epochs.unwrap_or(EPOCHS) as f64), Length::Steps);
    Pipeline::read(DATA)
        .decode_images("image", pixels)
        .batch(32)
        .train(model, Recipe::new(Adam::new(5e-3)).schedule(Decay::cosine(end)))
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
