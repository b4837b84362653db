//! A stateful Timely operator of your own: each epoch trains at most 200 images of each class.
//!
//! `cargo run --release --example custom_operator -- -w 2`

use std::collections::BTreeMap;

use epochflow::arrow::array::{AsArray, BooleanArray};
use epochflow::arrow::datatypes::UInt8Type;
use epochflow::operators::{Flow, SampleStream};
use epochflow::prelude::*;
use epochflow::timely::dataflow::channels::pact::Exchange;
use epochflow::timely::dataflow::operators::Operator;

const QUOTA: u32 = 200;

/// One worker sees all of an epoch, and takes each window's blocks in the order of their ids.
/// Since it never goes by arrival, it keeps the same rows on any number of workers. Its counts are
/// in no checkpoint, so to resume it, keep the whole data in one window.
fn quota<'scope>(blocks: SampleStream<'scope>, flow: &Flow<'scope>) -> SampleStream<'scope> {
    let ledger = flow.ledger();
    blocks.unary_frontier(Exchange::new(Samples::epoch), "Quota", |_, _| {
        let mut windows = BTreeMap::new();
        let mut epoch = 0;
        let mut taken = [0; 256];
        move |(input, frontier), output| {
            input.for_each(|message, blocks| {
                let time = message.retain_least(0).expect("samples have a time");
                windows.entry(*time).or_insert((time, Vec::new())).1.append(blocks);
            });
            while let Some(window) = windows.first_entry().filter(|first| !frontier.less_equal(first.key())) {
                let (time, mut blocks) = window.remove();
                if time.0 != epoch {
                    epoch = time.0;
                    taken = [0; 256];
                }
                blocks.sort_by_key(|block| block.ids()[0]);
                for block in blocks {
                    let (kept, surplus) = take(&block, &mut taken).unwrap_or_else(|error| error.raise());
                    // Without this line, the audit would end the run and name the missing rows.
                    ledger.dropped(&surplus);
                    output.session(&time).give(kept);
                }
            }
        }
    })
}

/// Splits a block into the rows within their class's quota and the rest.
fn take(block: &Samples, taken: &mut [u32; 256]) -> Result<(Samples, Samples)> {
    let labels = block.column("label")?.as_primitive::<UInt8Type>();
    block.split(&BooleanArray::from_unary(labels, |label| {
        taken[usize::from(label)] += 1;
        taken[usize::from(label)] <= QUOTA
    }))
}

fn linear(vars: &Vars) -> Result<impl Model + use<>> {
    let layer = Dense::new(vars / "layer", 784, 10)?;
    Ok(move |batch: &MicroBatch| {
        Loss::cross_entropy(
            &layer.forward(&(batch.floats("image", 784)? / 255.0))?,
            &batch.classes("label", 10)?,
        )
    })
}

fn train() -> Result<()> {
    let report = Pipeline::read("pipelines/data/*.parquet")
        .operator(quota)
        .batch(100)
        .train(linear, Adam::new(3e-3))
        .epochs(3)
        .run(Flags::from_args()?)?;
    for epoch in report.epochs {
        println!("epoch {}: {} of {} rows", epoch.epoch, epoch.rows, epoch.audit.planned);
    }
    Ok(())
}

fn main() {
    train().unwrap_or_else(|error| error.exit());
}
