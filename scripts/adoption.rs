//! The pipeline of `adoption.py`: a language model over the bytes of texts of any length, with a loss per
//! token, and an operator that drops repeated texts.

use std::collections::{BTreeMap, HashSet};

use epochflow::arrow::array::AsArray;
use epochflow::metrics::Accuracy;
use epochflow::nn::Lstm;
use epochflow::operators::{Flow, SampleStream};
use epochflow::prelude::*;
use epochflow::timely::dataflow::channels::pact::Exchange;
use epochflow::timely::dataflow::operators::Operator;

/// Keeps the first of equal texts in each window. Nothing outlives a window, so a resume needs no state.
fn distinct<'scope>(blocks: SampleStream<'scope>, flow: &Flow<'scope>) -> SampleStream<'scope> {
    let ledger = flow.ledger();
    blocks.unary_frontier(Exchange::new(Samples::epoch), "Distinct", |_, _| {
        let mut windows = BTreeMap::new();
        move |(input, frontier), output| {
            input.for_each(|message, blocks| {
                let time = message.retain_least(0).expect("samples have a time");
                windows.entry(*time).or_insert((time, Vec::new())).1.append(blocks);
            });
            while let Some(window) = windows.first_entry().filter(|first| !frontier.less_equal(first.key())) {
                let (time, mut blocks) = window.remove();
                let mut seen = HashSet::new();
                blocks.sort_by_key(|block| block.ids()[0]);
                for block in blocks {
                    let (new, repeated) = sift(&block, &mut seen).unwrap_or_else(|error| error.raise());
                    ledger.dropped(&repeated);
                    output.session(&time).give(new);
                }
            }
        }
    })
}

fn sift(block: &Samples, seen: &mut HashSet<Option<String>>) -> Result<(Samples, Samples)> {
    let texts = block.column("text")?.as_string::<i32>();
    block.split(&texts.iter().map(|text| Some(seen.insert(text.map(str::to_owned)))).collect())
}

fn language_model(vars: &Vars) -> Result<impl Model + use<>> {
    let embedding = Embedding::new(vars / "embedding", 256, 16, Init::Normal(1.0))?;
    let lstm = Lstm::new(vars / "lstm", 16, 48)?;
    let dropout = Dropout::new(vars / "dropout", 0.1)?;
    let output = Dense::new(vars / "output", 48, 256)?;
    let accuracy = vars.metric("accuracy", Accuracy);
    Ok(move |batch: &MicroBatch| {
        let ([bytes], mask) = batch.padded(["text"])?;
        let earlier = embedding.forward(&(bytes.constant_pad_nd([1, -1]) * &mask), batch)?;
        let logits = output.forward(&dropout.forward(&lstm.forward(&earlier, batch)?, batch)?)?;
        accuracy.update(&logits.index(&[Some(&mask)]), &bytes.masked_select(&mask), batch)?;
        Loss::masked_cross_entropy(&logits, &bytes, &mask)
    })
}

fn main() {
    let data = Pipeline::read("texts").operator(distinct).batch(30);
    let trainer = data.train(language_model, Adam::new(0.01)).epochs(3).eval_on("held-out.jsonl");
    Flags::from_args().and_then(|flags| trainer.run(flags)).unwrap_or_else(|error| error.exit());
}
