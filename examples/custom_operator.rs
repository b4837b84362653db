//! A Timely operator of your own, which waits for feedback: each epoch drops the rows that the epoch before found easiest.
//!
//! `cargo run --release --example custom_operator -- -w 2`

use std::collections::BTreeMap;

use epochflow::operators::{Flow, Reported, SampleStream};
use epochflow::prelude::*;
use epochflow::tch::Reduction;
use epochflow::timely::dataflow::channels::pact::Exchange;
use epochflow::timely::dataflow::operators::Operator;

const EASY_LOSS: f32 = 0.05;

/// Worker 0 gets all blocks and all reports, and so owns the state's one key. `Pipeline::feedback_column` and a
/// filter do the same on all workers.
fn without_easy<'scope>(blocks: SampleStream<'scope>, flow: &Flow<'scope>) -> SampleStream<'scope> {
    let easy = flow.state::<Vec<u64>>("easy");
    let ledger = flow.ledger();
    let to_first = Exchange::new(|_: &Samples| 0);
    blocks.binary_frontier(
        flow.feedback("loss"),
        to_first,
        Exchange::new(|_: &Reported| 0),
        "Easy",
        |_, _| {
            let mut waiting = BTreeMap::<_, (_, Vec<Samples>, Vec<Reported>)>::new();
            move |(blocks, blocks_frontier), (reports, reports_frontier), output| {
                blocks.for_each(|message, blocks| {
                    let time = message.retain_least(0).expect("samples have a time");
                    waiting.entry(*time).or_insert((time, Vec::new(), Vec::new())).1.append(blocks);
                });
                reports.for_each(|message, reports| {
                    let time = message.retain_least(0).expect("reports have a time");
                    waiting.entry(*time).or_insert((time, Vec::new(), Vec::new())).2.append(reports);
                });
                let is_complete =
                    |time: &_| !blocks_frontier.less_equal(time) && !reports_frontier.less_equal(time);
                while let Some(first) = waiting.first_entry().filter(|first| is_complete(first.key())) {
                    let (time, blocks, reports) = first.remove();
                    if time.1 == 0 {
                        let mut ids: Vec<_> =
                            reports.iter().filter(|one| one.value < EASY_LOSS).map(|one| one.id).collect();
                        ids.sort_unstable();
                        easy.insert(*time, 0, ids);
                    }
                    let easy = easy.get(0).unwrap_or_default();
                    for block in blocks {
                        let is_hard =
                            block.ids().iter().map(|id| Some(easy.binary_search(id).is_err())).collect();
                        let (kept, dropped) = block.split(&is_hard).unwrap_or_else(|error| error.raise());
                        ledger.dropped(&dropped);
                        output.session(&time).give(kept);
                    }
                }
            }
        },
    )
}

fn linear(vars: &Vars) -> Result<impl Model + use<>> {
    let layer = Dense::new(vars / "layer", 784, 10)?;
    Ok(move |batch: &MicroBatch| {
        let logits = layer.forward(&(batch.floats("image", 784)? / 255.0))?;
        let losses = logits.cross_entropy_loss::<Tensor>(
            &batch.classes("label", 10)?,
            None,
            Reduction::None,
            -100,
            0.0,
        );
        batch.report("loss", &losses)?;
        Loss::per_row(&losses)
    })
}

fn train() -> Result<()> {
    let report = Pipeline::read("pipelines/data/*.parquet")
        .operator(without_easy)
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
