//! The programs that `operators.py` measures: one with much state, one with a large join, and one with feedback.

use std::time::Instant;

use clap::{Parser, ValueEnum};
use epochflow::Trainer;
use epochflow::callbacks::{Callback, Run};
use epochflow::data::{Join, Sampler};
use epochflow::operators::{Flow, ProcessByKey, SampleStream};
use epochflow::prelude::*;
use epochflow::reports::Epoch;
use epochflow::tch::Reduction;
use epochflow::timely::dataflow::operators::vec::Map;

#[derive(Parser)]
struct Arguments {
    task: Task,
    /// The table to join
    #[arg(long, default_value = "")]
    table: String,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Task {
    State,
    Join,
    NoFeedback,
    Column,
    Sampler,
}

/// Keeps a number for every key, and passes on a few rows.
fn remember_all<'scope>(blocks: SampleStream<'scope>, flow: &Flow<'scope>) -> SampleStream<'scope> {
    let epochs = flow.state::<u64>("epochs");
    let ledger = flow.ledger();
    let keys = |block: &Samples| Ok(block.hashes("key")?.into_iter().map(|key| (key, ())).collect());
    let remember = move |time @ (epoch, _), key, ()| _ = epochs.insert(time, key, epoch);
    blocks.process_by_key(flow, keys, remember).map(move |(block, _)| {
        ledger.dropped(&block.slice(1, block.len() - 1));
        block.slice(0, 1)
    })
}

/// Prints the seconds until the first step can start, and those of a checkpoint: the pause, and until it is on the disk.
struct Stopwatch(Instant);

impl Callback for Stopwatch {
    fn on_start(&mut self, _: &mut Run) -> Result<()> {
        println!("start {}", self.0.elapsed().as_secs_f64());
        Ok(())
    }

    fn on_epoch(&mut self, _: &Epoch, _: &mut Run) -> Result<()> {
        self.0 = Instant::now();
        Ok(())
    }

    fn on_checkpoint(&mut self, run: &mut Run) -> Result<()> {
        println!("pause {}", self.0.elapsed().as_secs_f64());
        run.last_checkpoint()?;
        println!("saved {}", self.0.elapsed().as_secs_f64());
        Ok(())
    }
}

fn linear(pipeline: Pipeline, column: &'static str, width: i64) -> Trainer {
    let model = move |vars: &Vars| {
        let layer = Dense::new(vars / "layer", width, 1)?;
        Ok(move |batch: &MicroBatch| {
            Loss::per_row(&layer.forward(&batch.floats(column, width)?.sin())?.square())
        })
    };
    pipeline.batch(1024).train(model, Sgd::new(1e-3))
}

/// The layers of the `autoencoder` program. Its classifier's loss for each row is what it reports.
fn autoencoder(vars: &Vars) -> Result<impl Model + use<>> {
    let stack = |name: &str, widths: &[i64]| -> Result<Vec<_>> {
        widths
            .windows(2)
            .enumerate()
            .map(|(at, size)| Dense::new(vars / name / at, size[0], size[1]))
            .collect()
    };
    let encoder = stack("encoder", &[784, 1024, 256, 128])?;
    let decoder = stack("decoder", &[128, 128, 256, 1024, 784])?;
    let head = stack("head", &[128, 128, 64, 32])?;
    let output = Dense::new(vars / "output", 32, 10)?;
    let through = |layers: &[Dense], input: &Tensor| -> Result<Tensor> {
        layers.iter().try_fold(input.shallow_clone(), |input, layer| Ok(layer.forward(&input)?.relu_()))
    };
    Ok(move |batch: &MicroBatch| {
        let pixels = batch.floats("image", 784)? / 255.0;
        let code = through(&encoder, &pixels)?;
        let logits = output.forward(&through(&head, &code)?)?;
        let losses = logits.cross_entropy_loss::<Tensor>(
            &batch.classes("label", 10)?,
            None,
            Reduction::None,
            -100,
            0.0,
        );
        batch.report("weight", &(&losses + 1.0))?;
        Ok(Loss::mse(&through(&decoder, &code)?, &pixels)? + Loss::per_row(&losses)?)
    })
}

fn main() {
    let Arguments { task, table, flags } = Arguments::parse();
    let data = Pipeline::read(Source::files(&flags.train));
    let with_autoencoder = |data: Pipeline| data.batch(1024).train(autoencoder, Adam::keras(1e-3));
    let trainer = match task {
        Task::State => linear(data.operator(remember_all), "key", 1).callback(Stopwatch(Instant::now())),
        Task::Join => linear(data.join(Join::new(table, "key")), "features", 1024),
        Task::NoFeedback => with_autoencoder(data),
        Task::Column => with_autoencoder(data.feedback_column("weight")),
        Task::Sampler => with_autoencoder(data.sampler(Sampler::by_feedback("weight"))),
    };
    trainer.quiet().run(flags).unwrap_or_else(|error| error.exit());
}
