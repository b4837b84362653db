//! Feedback from the model to the next epoch's plan: a row with a high loss is drawn more often.
//!
//! The loss of such an epoch is that of its harder rows, so judge the model by its evaluation.
//!
//! `cargo run --release --example hard_examples -- -w 2 --validation-split 0.2`

use std::sync::Arc;

use epochflow::arrow::array::{ArrayRef, Float32Array, RecordBatch};
use epochflow::data::Sampler;
use epochflow::prelude::*;
use epochflow::tch::Reduction;
use epochflow::{Rng, Trainer};

/// Every row keeps this much weight, so that the model is still tried on what it has learnt.
pub const LEAST_WEIGHT: f64 = 0.05;

fn classifier(vars: &Vars) -> Result<impl Model + use<>> {
    let layer = Dense::new(vars / "layer", 2, 1)?;
    Ok(move |batch: &MicroBatch| {
        let logits = layer.forward(&batch.floats("x,y", 2)?)?;
        let labels = batch.floats("label", 1)?;
        let losses = logits.binary_cross_entropy_with_logits::<Tensor>(&labels, None, None, Reduction::None);
        batch.report("weight", &(&losses + LEAST_WEIGHT))?;
        Loss::per_row(&losses)
    })
}

/// Generates 100 of the 600 points. Their label tells the side of a line, so the hard ones lie near that.
pub fn block(number: u64) -> Result<RecordBatch> {
    let mut rng = Rng::keyed(&[number]);
    let [x, y] = [(); 2].map(|()| (0..100).map(|_| 3.0 * rng.normal() as f32).collect::<Vec<_>>());
    let labels = x.iter().zip(&y).map(|(x, y)| f32::from(x + 2.0 * y > 1.0)).collect();
    let columns = [x, y, labels].map(|values| Arc::new(Float32Array::from(values)) as ArrayRef);
    Ok(RecordBatch::try_from_iter(["x", "y", "label"].into_iter().zip(columns))?)
}

pub fn trainer() -> Result<Trainer> {
    let blocks = (0..6).map(block).collect::<Result<Vec<_>>>()?;
    let data = Pipeline::read(Source::batches(blocks)).sampler(Sampler::by_feedback("weight")).batch(60);
    Ok(data.train(classifier, Sgd::new(0.5)).epochs(4).micro_batches(4))
}

fn main() {
    let run = || trainer()?.run(Flags::from_args()?);
    run().unwrap_or_else(|error| error.exit());
}
