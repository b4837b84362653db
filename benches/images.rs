//! Reads folders of images into normalised crops of 224 × 224 for a model that costs nothing, and prints the seconds to the end.

use std::time::Instant;

use epochflow::data::Pixels;
use epochflow::nn::Normalize;
use epochflow::prelude::*;

fn tensors_only(vars: &Vars) -> Result<impl Model + use<>> {
    let weight = vars.parameter("weight", &[], Init::Constant(0.0));
    let normalize = Normalize::imagenet(vars)?;
    Ok(move |batch: &MicroBatch| {
        drop((normalize.forward(&batch.tensor("image")?)?, batch.tensor("label")?));
        Loss::global(&weight)
    })
}

fn main() {
    let started = Instant::now();
    let pixels = Pixels::rgb(224, 224).random_resized_crop(0.08..=1.0).random_horizontal_flip();
    let batches = Pipeline::read(Source::files(["images"]).columns(["image", "label"]))
        .decode_images("image", pixels)
        .batch(64);
    let trainer = batches.train(tensors_only, Sgd::new(0.0));
    Flags::from_args().and_then(|flags| trainer.run(flags)).unwrap_or_else(|error| error.exit());
    println!("{}", started.elapsed().as_secs_f64());
}
