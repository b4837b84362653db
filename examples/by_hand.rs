//! The operators in a Timely dataflow of your own, with Timely's operators beside them.
//!
//! `Plan::train` runs the same operators with checkpoints, evaluation and logs.
//!
//! `cargo run --release --example by_hand -- -w 2`

use epochflow::operators::*;
use epochflow::prelude::*;
use epochflow::timely::dataflow::operators::vec::*;
use epochflow::timely::dataflow::operators::{Inspect, Probe};

/// Rebuilds each image from 32 numbers.
fn bottleneck(vars: &Vars) -> Result<impl Model + use<>> {
    let down = Dense::new(vars / "down", 784, 32)?;
    let up = Dense::new(vars / "up", 32, 784)?;
    Ok(move |batch: &MicroBatch| {
        let pixels = batch.floats("image", 784)? / 255.0;
        Loss::mse(&up.forward(&down.forward(&pixels)?)?, &pixels)
    })
}

fn train() -> Result<()> {
    let images = Source::files(["pipelines/data/fashion-mnist.parquet"]).columns(["image"]);
    let plan = Plan::new(images)?.batch_size(200).epochs(3).seed(7);

    let weights = Cluster::from_args()?.execute(move |worker| {
        let is_first_worker = worker.index() == 0;
        let (probe, weights) = worker.dataflow::<u64, _, _>(|scope| {
            let outputs = Flow::build(scope, &plan, |flow| {
                let steps = flow
                    .partition()
                    .shuffle_buffer(flow)
                    .batch(flow)
                    .forward_backward(flow, bottleneck)
                    .allreduce(flow, Adam::new(1e-3));
                steps
                    .clone()
                    .filter(move |step| is_first_worker && step.step % 20 == 0)
                    .inspect(|step| println!("step {}: loss {:.4}", step.step, step.loss));
                steps
            });
            let audited = outputs.epochs.filter(move |_| is_first_worker);
            let (probe, _) =
                audited.inspect(|epoch| println!("epoch {}: {} rows", epoch.epoch, epoch.rows)).probe();
            (probe, outputs.weights)
        });
        // The timestamps are epochs, so a probe tells which have been trained and audited.
        worker.step_or_park_while(None, || !probe.done());
        Ok(weights)
    })?;
    println!("{:?}", weights[0]);
    Ok(())
}

fn main() {
    train().unwrap_or_else(|error| error.exit());
}
