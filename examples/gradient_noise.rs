//! Stages on gradients: one clips each micro-batch's, and one adds noise to their sum.
//!
//! This is a regulariser, and gives no differential privacy. The noise follows the seed, and nothing accounts for a budget.
//!
//! `cargo run --release --example gradient_noise -- -w 2 --out runs/noise --log-norms 10`

use std::sync::Arc;

use epochflow::arrow::array::{ArrayRef, Float32Array, RecordBatch};
use epochflow::optim::{ParameterTensor, StageContext};
use epochflow::prelude::*;
use epochflow::{Rng, Trainer};

/// The largest norm of the gradient of a micro-batch's mean loss.
pub const MOST_NORM: f64 = 1.0;

fn clip(gradients: &mut [ParameterTensor], context: &mut StageContext) -> Result<()> {
    // A micro-batch's gradient is its share of the batch's, so the bound is shared out too.
    let most = MOST_NORM * context.rows as f64 / context.batch_rows as f64;
    let norm =
        gradients.iter().map(|gradient| gradient.values.norm().double_value(&[])).fold(0.0, f64::hypot);
    context.log("clipped", f64::from(norm > most));
    for gradient in gradients.iter_mut().filter(|_| norm > most) {
        gradient.values *= most / norm;
    }
    Ok(())
}

fn network(vars: &Vars) -> Result<impl Model + use<>> {
    let hidden = Dense::new(vars / "hidden", 1, 64)?;
    let output = Dense::new(vars / "output", 64, 1)?;
    Ok(move |batch: &MicroBatch| {
        let predicted = output.forward(&hidden.forward(&batch.floats("x", 1)?)?.tanh())?;
        Loss::mse(&predicted, &batch.floats("y", 1)?)
    })
}

/// Generates 600 points on a sine, of which a few are far off.
pub fn points() -> Result<RecordBatch> {
    let mut rng = Rng::keyed(&[0]);
    let x: Vec<_> = (0..600).map(|_| rng.normal() as f32).collect();
    let y = x.iter().map(|x| x.sin() + if rng.below(100) == 0 { 5.0 } else { 0.0 }).collect();
    let [x, y] = [x, y].map(|values| Arc::new(Float32Array::from(values)) as ArrayRef);
    Ok(RecordBatch::try_from_iter([("x", x), ("y", y)])?)
}

/// `noise` is the standard deviation of what each weight's gradient gets.
pub fn trainer(noise: f64) -> Result<Trainer> {
    let recipe = Recipe::new(Sgd::new(0.05)).micro_batch_stage("clip", clip).gradient_stage(
        "noise",
        "*",
        move |gradient, _| {
            // These numbers depend only on the seed, the step and the parameter.
            gradient.values += gradient.values.randn_like() * noise;
            Ok(())
        },
    );
    let data = Pipeline::read(Source::batches([points()?])).batch(56);
    Ok(data.train(network, recipe).epochs(3).micro_batches(8).setting("noise", noise))
}

fn main() {
    let run = || trainer(0.01)?.run(Flags::from_args()?);
    run().unwrap_or_else(|error| error.exit());
}
