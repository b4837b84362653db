//! Trains ResNet-18 on images as torchvision's recipe does: random crops and flips, label smoothing, and SGD.

mod arguments;
#[path = "../augmentation.rs"]
mod augmentation;
#[path = "../fashion_mnist.rs"]
mod fashion_mnist;
mod model;
mod network;

use arguments::Arguments;
use clap::Parser;
use epochflow::data::{Fit, Pixels};
use epochflow::nn::BatchNormMode;
use epochflow::optim::schedule::Decay;
use epochflow::prelude::*;
use model::Classifier;

const EPOCHS: u64 = 5;
const BUILT_IN_ROWS: usize = 1500;

fn recipe(flags: &Flags, local_batch_norm: bool) -> Recipe {
    let [end, warmup] = match flags.steps {
        Some(steps) => [steps.max(1), steps / 10].map(Length::Steps),
        None => [1.0, 0.1].map(|part| Length::Epochs(part * flags.epochs.unwrap_or(EPOCHS).max(1) as f64)),
    };
    let recipe = Recipe::new(Sgd::new(0.05).momentum(0.9).weight_decay(5e-5))
        .schedule(Decay::cosine(end).warmup(warmup));
    if local_batch_norm { recipe.batch_norm("*", BatchNormMode::Local) } else { recipe }
}

fn run(Arguments { job, local_batch_norm, flags }: Arguments) -> Result<()> {
    if local_batch_norm && flags.batch_norm.is_some() {
        return Err(Error::user(
            "--local-batch-norm stands for --batch-norm local; give only one of the two",
        ));
    }
    let source = if flags.train.is_empty() {
        fashion_mnist::first(BUILT_IN_ROWS)?
    } else {
        Source::files(&flags.train)
    };
    let source =
        source.columns([&job.image, &job.label]).expect_classes(&job.label, job.classes.unwrap_or(1 << 24));
    let mut pipeline = Pipeline::read(source);
    if job.classes.is_none() {
        let fit = Fit::new().measure(&job.label).including_validation_split();
        // A new head has the classes of the new data.
        pipeline = pipeline.fit(if flags.new_weights.is_empty() { fit } else { fit.always_refit() });
    }
    let pixels = Pixels::rgb(job.side, job.side).resize_shorter_side(job.side * 8 / 7);
    let settings = format!("{:?}", (&job.image, &job.label, job.side));
    let augmentation = format!("{:?}", job.augmentation);
    let mut trainer = pipeline
        .decode_images(&job.image, job.augmentation.add_to(pixels))
        .batch(64)
        .train(move |vars| Classifier::new(vars, &job), recipe(&flags, local_batch_norm))
        .epochs(EPOCHS)
        .setting("--image, --label and --side", settings);
    if flags.trains() {
        trainer = trainer.setting("the augmentation", augmentation);
    }
    if flags.train.is_empty() {
        trainer = trainer.validation_split(0.1);
    }
    trainer.run(flags).map(drop)
}

fn main() {
    run(Arguments::parse()).unwrap_or_else(|error| error.exit());
}
