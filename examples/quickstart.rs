//! A whole training program: `cargo run --release --example quickstart -- -w 2`
use epochflow::prelude::*;

fn classifier(vars: &Vars) -> Result<impl Model + use<>> {
    let hidden = Dense::new(vars / "hidden", 784, 128)?;
    let output = Dense::new(vars / "output", 128, 10)?;
    Ok(move |batch: &MicroBatch| {
        let pixels = batch.floats("image", 784)? / 255.0;
        let logits = output.forward(&hidden.forward(&pixels)?.relu())?;
        Loss::cross_entropy(&logits, &batch.classes("label", 10)?)
    })
}

fn main() {
    let data = Pipeline::read("pipelines/data/*.parquet").shuffle_buffer(100_000).batch(128);
    let trainer = data.train(classifier, Adam::new(1e-3)).epochs(5);
    Flags::from_args().and_then(|flags| trainer.run(flags)).unwrap_or_else(|error| error.exit());
}
