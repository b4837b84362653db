//! The samples of each step, and their random numbers. Other tests show that they are right, and these that they stay.

use std::sync::{Arc, Mutex};

use epochflow::arrow::array::{FixedSizeBinaryArray, Float64Array, StringArray};
use epochflow::data::{Mixture, Packing, Sampler, StoppingStrategy};
use epochflow::prelude::*;

use crate::processes::Scratch;
use crate::support::*;

#[test]
fn the_order_of_samples_is_this_one() {
    const ORDER: [[u64; 20]; 2] = [
        [11, 17, 2, 3, 16, 13, 12, 18, 1, 14, 0, 15, 8, 10, 5, 4, 7, 19, 6, 9],
        [14, 5, 9, 4, 7, 12, 8, 19, 11, 13, 6, 10, 1, 15, 18, 16, 3, 2, 0, 17],
    ];
    let files = counting_files(&[7, 13], 4);
    for workers in [1, 3] {
        let (scratch, pipeline) = (Scratch::new(), Pipeline::read(files.path()).shuffle_buffer(12).batch(6));
        let trainer = Witness::default().train(pipeline).seed(42).epochs(2);
        run(trainer.log_samples().out(scratch.path("run")), workers).unwrap();
        assert_eq!(scratch.samples("run").iter().map(|row| row[3]).collect::<Vec<_>>(), ORDER.concat());
    }
}

/// Each is cut into blocks or windows by another limit.
#[test]
fn large_data_is_cut_in_these_places() {
    let first_batch = |pipeline: Pipeline| {
        let witness = Witness::default();
        run(witness.train(pipeline.batch(4)).max_steps(1), 1).unwrap();
        witness.epoch(0)
    };
    assert_eq!(first_batch(counting(200_000).shuffle_buffer(1)), [51256, 67591, 72460, 74789], "65,536 rows");

    let (scratch, lines) = (Scratch::new(), (0..50_000).map(|row| format!("{row},{:x<100}\n", "")));
    let text = scratch.write("text.csv", "value,filler\n".to_owned() + &lines.collect::<String>());
    assert_eq!(
        first_batch(Pipeline::read(text).shuffle_buffer(1)),
        [20638, 21109, 30027, 30668],
        "2 MiB of text"
    );

    let filler = FixedSizeBinaryArray::new(1 << 16, vec![0_u8; 600 << 16].into(), None);
    let wide = |at: i64| {
        let values = numbers(600 * at..600 * at + 600).column(0).clone();
        table([("value", values), ("filler", Arc::new(filler.clone()))])
    };
    let wide = Pipeline::read(Source::batches((0..8).map(wide)));
    assert_eq!(first_batch(wide), [15, 712, 2011, 3058], "16 MiB in a block, and 256 MiB in a window");
}

#[test]
fn a_samples_draws_and_the_ids_of_its_children_are_these() {
    let samples = collect(counting(2), 1).unwrap().0;
    assert_eq!(
        samples.rngs("noise").map(|mut rng| rng.bits()).collect::<Vec<_>>(),
        [18242506458883332115, 10193594508140432482]
    );
    let splitting = counting(2).flat_map(|_| Ok((numbers(0..3), vec![0, 0, 1])));
    assert_eq!(
        collect(splitting, 1).unwrap().0.ids(),
        [13986877780408883361, 7409053100987660688, 6933061190502690575]
    );
}

/// Returns each epoch's values in the order in which they are trained.
fn order_of(pipeline: Pipeline) -> Vec<Vec<i64>> {
    let witness = Witness::default();
    run(witness.train(pipeline.shuffle_buffer(8).batch(100)).seed(42).epochs(2), 1).unwrap();
    witness.micro_batches().concat()
}

#[test]
fn a_mixture_draws_these_rows() {
    let order = |strategy| {
        let large = Source::batches((0..4).map(|block| numbers(4 * block..4 * block + 4)));
        let mixture = Mixture::by_rows().source("large", large, 2.0).source(
            "small",
            Source::batches([numbers(50..53)]),
            1.0,
        );
        order_of(Pipeline::read(mixture.stopping_strategy(strategy)))
    };
    assert_eq!(
        order(StoppingStrategy::FirstExhausted),
        [[50, 0, 5, 51, 4, 3, 2, 52, 1], [50, 7, 51, 6, 8, 9, 52, 10, 11]]
    );
    assert_eq!(
        order(StoppingStrategy::AllExhausted),
        [
            [13, 51, 14, 50, 9, 52, 8, 12, 15, 6, 51, 11, 10, 5, 52, 4, 50, 1, 2, 0, 51, 50, 7, 3],
            [50, 10, 11, 1, 8, 51, 52, 9, 0, 3, 6, 51, 52, 5, 4, 2, 50, 12, 15, 50, 52, 13, 7, 14]
        ]
    );
}

#[test]
fn a_sampler_draws_these_rows() {
    let block = |at: i64| {
        let values = 4 * at..4 * at + 4;
        let weights: Float64Array = values.clone().map(|value| (value % 5) as f64).collect();
        let classes = numbers(values.clone().map(|value| value / 9)).column(0).clone();
        table([
            ("value", numbers(values).column(0).clone()),
            ("weight", Arc::new(weights)),
            ("class", classes),
        ])
    };
    let order = |sampler| order_of(Pipeline::read(Source::batches((0..3).map(block))).sampler(sampler));
    assert_eq!(
        order(Sampler::by_column("weight")),
        [[4, 9, 8, 8, 9, 7, 4, 4, 3, 2, 3, 1], [8, 6, 4, 9, 4, 7, 2, 9, 9, 1, 8, 3]]
    );
    assert_eq!(
        order(Sampler::by_class("class").num_samples(10)),
        [[9, 11, 10, 11, 8, 4, 0, 2, 5, 1], [10, 5, 11, 4, 9, 3, 10, 2, 8, 9]]
    );
}

/// Each document repeats one letter.
fn documents(letters: &str) -> Source {
    let block = |letters: &[u8]| {
        let texts = letters
            .iter()
            .map(|&letter| char::from(letter).to_string().repeat(1 + usize::from(letter) * 5 % 11));
        table([("text", Arc::new(StringArray::from_iter_values(texts)) as _)])
    };
    Source::batches(letters.as_bytes().chunks(2).map(block))
}

/// Returns the labels of two epochs' sequences, with a dot for the end token.
fn sequences_of(source: impl Into<Source>, packing: Packing) -> String {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let shared = seen.clone();
    let model = move |vars: &Vars| {
        let (seen, weight) = (shared.clone(), vars.parameter("weight", &[], Init::Constant(0.0)));
        Ok(move |batch: &MicroBatch| {
            let rows = Vec::<Vec<i64>>::try_from(batch.packed()?.labels)?;
            let letter = |&label: &i64| u8::try_from(label).map_or('_', char::from);
            let rows: Vec<String> = rows.iter().map(|row| row.iter().map(letter).collect()).collect();
            seen.lock().unwrap().push(rows.join(" "));
            Loss::global(&weight)
        })
    };
    let pipeline = Pipeline::read(source).pack(packing).shuffle_buffer(4).batch(100);
    run(pipeline.train(model, Sgd::new(0.0)).seed(42).epochs(2), 1).unwrap();
    seen.lock().unwrap().join(" | ")
}

#[test]
fn documents_are_packed_into_these_sequences() {
    let packing = || Packing::new("text", 8, b'.'.into());
    assert_eq!(
        sequences_of(documents("abcdef"), packing()),
        "c.dddddd .eeeeeee eeee.fff bbbbb.__ ff.aa.bb | eeeeeeee eee.ffff f.c.dddd bbbbb.__ dd.aa.bb"
    );
    assert_eq!(
        sequences_of(documents("abcdef"), packing().best_fit()),
        "c.fffff. eeeeeeee dddddd._ bbbbbbb. eee.aa._ | eeeeeeee fffff.c. eee.aa._ bbbbbbb. dddddd._"
    );
    let mixture =
        Mixture::by_tokens().source("large", documents("abcdef"), 2.0).source("small", documents("XY"), 1.0);
    assert_eq!(
        sequences_of(mixture, packing()),
        "c.ddddda bbbbbb.Y aX.YYY.b YY._____ | d.eeeeee YY._____ eX.YYYee ee.ffffY"
    );
}
