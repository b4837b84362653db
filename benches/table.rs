//! Reads the benchmarks' table into tensors for a model that costs nothing, and prints the seconds
//! to the end. With `--max-steps` it first prints the seconds to the first step.

use std::time::Instant;

use epochflow::callbacks::{Callback, Run};
use epochflow::prelude::*;
use epochflow::reports::Step;

/// Prints the seconds from the start of `main` to the end of the first step.
struct FirstStep(Option<Instant>);

impl Callback for FirstStep {
    fn on_step(&mut self, _: &Step, _: &mut Run) -> Result<()> {
        if let Some(started) = self.0.take() {
            println!("{}", started.elapsed().as_secs_f64());
        }
        Ok(())
    }
}

fn tensors_only(vars: &Vars) -> Result<impl Model + use<>> {
    let weight = vars.parameter("weight", &[], Init::Constant(0.0));
    Ok(move |batch: &MicroBatch| {
        let _tensors = (batch.floats("f*", 13)?, batch.floats("c*", 26)?, batch.tensor("label")?);
        Loss::global(&weight)
    })
}

fn main() {
    let started = Instant::now();
    let flags = Flags::from_args().unwrap_or_else(|error| error.exit());
    let mut trainer = Pipeline::read("table").batch(4096).train(tensors_only, Sgd::new(0.0));
    if flags.max_steps.is_some() {
        trainer = trainer.callback(FirstStep(Some(started)));
    }
    trainer.run(flags).unwrap_or_else(|error| error.exit());
    println!("{}", started.elapsed().as_secs_f64());
}
