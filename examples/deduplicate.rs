//! An operator with saved state: each epoch trains only the first row that it meets of each text.
//!
//! `cargo run --release --example deduplicate -- -w 2`

use std::sync::Arc;

use epochflow::arrow::array::{ArrayRef, Float32Array, RecordBatch, StringArray};
use epochflow::operators::{Flow, ProcessByKey, SampleStream};
use epochflow::prelude::*;
use epochflow::timely::dataflow::operators::vec::Map;
use epochflow::{Rng, Trainer};

fn deduplicate<'scope>(blocks: SampleStream<'scope>, flow: &Flow<'scope>) -> SampleStream<'scope> {
    // Each worker has the texts whose hashes it owns, with the last epoch that has met each.
    let last_epochs = flow.state::<u64>("last_epochs");
    let ledger = flow.ledger();
    let texts = |block: &Samples| Ok(block.hashes("text")?.into_iter().map(|key| (key, ())).collect());
    let is_first = move |time @ (epoch, _), text, ()| last_epochs.insert(time, text, epoch) != Some(epoch);

    blocks.process_by_key(flow, texts, is_first).map(move |(block, is_first)| {
        let (kept, repeats) = block.split(&is_first.into()).unwrap_or_else(|error| error.raise());
        // Without this line, the audit would end the run and name the missing rows.
        ledger.dropped(&repeats);
        kept
    })
}

/// Generates 100 of the 1,200 rows. They have about 400 different texts.
pub fn block(number: u64) -> Result<RecordBatch> {
    let mut rng = Rng::keyed(&[number]);
    let pages: Vec<_> = (0..100).map(|_| rng.below(420)).collect();
    let texts = StringArray::from_iter_values(pages.iter().map(|page| format!("page {page}")));
    let x: Float32Array = pages.iter().map(|&page| page as f32 / 420.0).collect();
    let y: Float32Array = x.values().iter().map(|x| 2.0 * x - 1.0 + 0.1 * rng.normal() as f32).collect();
    Ok(RecordBatch::try_from_iter([
        ("text", Arc::new(texts) as ArrayRef),
        ("x", Arc::new(x)),
        ("y", Arc::new(y)),
    ])?)
}

fn line(vars: &Vars) -> Result<impl Model + use<>> {
    let layer = Dense::new(vars / "layer", 1, 1)?;
    Ok(move |batch: &MicroBatch| Loss::mse(&layer.forward(&batch.floats("x", 1)?)?, &batch.floats("y", 1)?))
}

pub fn trainer() -> Result<Trainer> {
    let blocks = (0..12).map(block).collect::<Result<Vec<_>>>()?;
    let data = Pipeline::read(Source::batches(blocks)).operator(deduplicate).shuffle_buffer(400).batch(36);
    Ok(data.train(line, Sgd::new(0.3)).epochs(3).micro_batches(4))
}

fn main() {
    let run = || trainer()?.run(Flags::from_args()?);
    run().unwrap_or_else(|error| error.exit());
}
