//! Stages of your own: a filter before the shuffle, and a random mirror image after it.
//!
//! `cargo run --release --example custom_stage -- -w 2`

use std::sync::Arc;

use epochflow::arrow::array::{AsArray, BooleanArray, FixedSizeListArray, RecordBatch, UInt8Array};
use epochflow::arrow::datatypes::UInt8Type;
use epochflow::prelude::*;

const SIDE: usize = 28;
const BAG: u8 = 8;

/// Keeps all but the bags. The batches stay full, and the audit knows about the rows that are dropped.
fn is_worn(samples: &Samples) -> Result<BooleanArray> {
    let labels = samples.column("label")?.as_primitive::<UInt8Type>();
    Ok(BooleanArray::from_unary(labels, |label| label != BAG))
}

/// Each sample has its own generator, so it is mirrored alike on any worker, and anew each epoch.
fn mirror(samples: &Samples) -> Result<RecordBatch> {
    let (item, size, pixels, nulls) = samples.column("image")?.as_fixed_size_list().clone().into_parts();
    let mut pixels = pixels.as_primitive::<UInt8Type>().values().to_vec();
    for (image, mut rng) in pixels.chunks_mut(SIDE * SIDE).zip(samples.rngs("mirror")) {
        if rng.uniform() < 0.5 {
            image.chunks_mut(SIDE).for_each(<[u8]>::reverse);
        }
    }
    let images = FixedSizeListArray::try_new(item, size, Arc::new(UInt8Array::from(pixels)), nulls)?;
    samples.records_with("image", Arc::new(images))
}

/// Plain `tch::nn` layers work too.
fn convolutional(vars: &Vars) -> Result<impl Model + use<>> {
    use epochflow::tch::nn;
    let convolution =
        nn::conv2d(vars / "convolution", 1, 8, 5, nn::ConvConfig { stride: 2, ..Default::default() });
    let output = nn::linear(vars / "output", 8 * 12 * 12, 10, Default::default());
    Ok(move |batch: &MicroBatch| {
        let images = batch.floats("image", 784)?.view([-1, 1, 28, 28]) / 255.0;
        let logits = images.apply(&convolution).relu().flat_view().apply(&output);
        Loss::cross_entropy(&logits, &batch.classes("label", 10)?)
    })
}

fn train() -> Result<()> {
    let report = Pipeline::read("pipelines/data/*.parquet")
        .filter(is_worn)
        .shuffle_buffer(100_000)
        .augment(mirror)
        .batch(64)
        .train(convolutional, Sgd::new(0.02).momentum(0.9))
        .epochs(3)
        .run(Flags::from_args()?)?;
    if let Some(epoch) = report.epochs.last() {
        println!("trained on {} rows and dropped {}", epoch.rows, epoch.audit.dropped);
    }
    Ok(())
}

fn main() {
    train().unwrap_or_else(|error| error.exit());
}
