//! Mixtures of sources, and held-out sets with names.

use std::collections::BTreeMap;

use epochflow::callbacks::{EarlyStopping, Goal};
use epochflow::data::{Mixture, Packing, StoppingStrategy};
use epochflow::prelude::*;
use serde_json::json;

use crate::gradients::network;
use crate::packing::{DOCUMENT, Seen, documents};
use crate::processes::Scratch;
use crate::resume::check_every_step;
use crate::support::*;

/// The values from 1000 on are those of the small source.
fn two_sources(weights: [f64; 2]) -> Mixture {
    let large = Source::batches((0..10).map(|block| numbers(30 * block..30 * (block + 1))));
    Mixture::by_rows().source("large", large, weights[0]).source(
        "small",
        Source::batches([numbers(1000..1050)]),
        weights[1],
    )
}

fn counts(values: Vec<i64>) -> BTreeMap<i64, usize> {
    sorted(values).chunk_by(|left, right| left == right).map(|same| (same[0], same.len())).collect()
}

#[test]
fn an_epoch_ends_with_its_first_source_and_the_next_goes_on_in_the_others() {
    let witness = Witness::default();
    let mixture = two_sources([2.0, 1.0]).weights_from_epoch(3, [1.0, 0.0]);
    let report =
        run(witness.train(Pipeline::read(mixture).shuffle_buffer(30).batch(30)).epochs(4), 3).unwrap();
    let three = counts((0..3).flat_map(|epoch| witness.epoch(epoch)).collect());
    assert!(
        three.len() == 350 && three.iter().all(|(&value, &count)| count == if value < 1000 { 1 } else { 3 })
    );
    assert_eq!(sorted(witness.epoch(3)), all(0..300));
    for (_, window) in witness.steps().iter().take(15) {
        assert_eq!(window.iter().filter(|&&value| value >= 1000).count(), 10);
    }
    let trained = |epoch: usize| {
        report.epochs[epoch]
            .sources
            .iter()
            .map(|source| (&source.name[..], source.rows.trained()))
            .collect::<Vec<_>>()
    };
    assert_eq!([trained(0), trained(3)], [[("large", 100), ("small", 50)], [("large", 300), ("small", 0)]]);
    assert_says(report.warnings.join("\n"), &["33.3% of \"large\"", "from epoch 3 on", "0.0% of \"small\""]);
}

#[test]
fn a_source_that_repeats_stays_out_of_its_validation_split_and_shows_in_the_audit() {
    let scratch = Scratch::new();
    let repeating = || {
        Pipeline::read(two_sources([2.0, 1.0]).stopping_strategy(StoppingStrategy::AllExhausted)).batch(450)
    };
    let witness = Witness::default();
    run(witness.train(repeating()).out(scratch.path("run")).log_samples(), 2).unwrap();
    assert!(
        counts(witness.epoch(0)).iter().all(|(&value, &count)| count == if value < 1000 { 1 } else { 3 })
    );
    assert_eq!(scratch.lines("run/epochs.jsonl")[0]["sources"], json!({"large": 300, "small": 150}));
    assert_says(
        scratch.tool("audit run").succeeded().stdout,
        &["450 trained, each once; the sample log agrees"],
    );
    assert!(!scratch.tool("audit run --step 0").succeeded().stdout.contains("made by a stage"));

    let witness = Witness::default();
    let report = run(witness.train(repeating()).validation_split(0.3), 2).unwrap();
    // The witness sees each held-out row once too, so a row that was both trained and held out would count 2 or 4.
    let seen = counts(witness.epoch(0));
    assert!(
        seen.len() == 350 && seen.iter().all(|(&value, &count)| count == 1 || (value >= 1000 && count == 3))
    );
    assert_eq!(
        report.evaluations[0].rows
            + report.epochs[0].sources[0].rows.trained()
            + report.epochs[0].sources[1].rows.trained() / 3,
        350
    );
}

#[test]
fn a_mixture_resumes_at_every_step() {
    check_every_step(|| {
        let mixture = two_sources([1.0, 1.0]).weights_from_epoch(1, [3.0, 1.0]);
        Pipeline::read(mixture)
            .shuffle_buffer(40)
            .batch(20)
            .train(|vars| network(vars, true), Adam::new(0.01))
            .epochs(2)
    });
}

#[test]
fn weights_in_tokens_hold_whatever_the_documents_lengths() {
    let mixture = Mixture::by_tokens()
        .source("one long", Source::batches([documents(0, &[999])]), 0.25)
        .source("many short", Source::batches([documents(1, &[2; 500]), documents(501, &[40; 90])]), 0.75);
    let seen = Seen::default();
    let report =
        run(seen.train(Pipeline::read(mixture).pack(Packing::new("tokens", 16, 0)).shuffle_buffer(200)), 3)
            .unwrap();
    let tokens: Vec<_> =
        report.epochs[0].sources.iter().map(|source| source.tokens.as_ref().unwrap().trained()).collect();
    assert_eq!(tokens, [1000, 3000]);
    assert!(!report.warnings.concat().contains("off its weight"), "{:?}", report.warnings);
    assert_eq!(seen.epoch(0).concat().iter().filter(|(_, label)| label / DOCUMENT == 1).count(), 999);
}

#[test]
fn a_stage_that_moves_the_shares_of_tokens_gets_one_warning() {
    let mixture = Mixture::by_tokens()
        .source("first", Source::batches([documents(0, &[15; 40])]), 0.5)
        .source("second", Source::batches([documents(40, &[15; 40])]), 0.5);
    // Each sequence is one document, and those of the first half of the first source are dropped.
    let sequences = Pipeline::read(mixture).pack(Packing::new("tokens", 16, 0)).filter(|samples| {
        let labels = Vec::<Vec<i64>>::try_from(samples.packed()?.labels).unwrap();
        Ok(labels.iter().map(|labels| labels[0] / DOCUMENT > 20).collect::<Vec<_>>().into())
    });
    let report = run(Seen::default().train(sequences).epochs(2), 2).unwrap();
    assert_eq!(report.warnings.len(), 1, "{:?}", report.warnings);
    assert_warns(&report, &["the share of \"first\"", "over 5% off its weight"]);
}

#[test]
fn a_mixture_that_cannot_be_drawn_is_refused() {
    let rows = || Source::batches([numbers(0..3)]);
    for (mixture, parts) in [
        (two_sources([0.0, 0.0]), &["have the weights [0.0, 0.0]"][..]),
        (two_sources([1.0, f64::NAN]), &["have the weights"]),
        (two_sources([1.0, 1.0]).weights_from_epoch(2, [1.0]), &["have the weights [1.0]"]),
        (two_sources([1.0, 1.0]).source("small", rows(), 1.0), &["\"small\" twice"]),
        (
            two_sources([1.0, 1.0]).source("none", Source::batches([numbers(0..0)]), 1.0),
            &["\"none\" has no rows"],
        ),
        (
            two_sources([1.0, 1.0]).source("own", rows().skip_bad_rows(1), 1.0),
            &["the source \"own\"", "rules for rows"],
        ),
        (
            two_sources([1e-9, 1.0]).stopping_strategy(StoppingStrategy::AllExhausted),
            &["would repeat the source \"small\""],
        ),
        (Mixture::by_tokens().source("rows", rows(), 1.0), &["takes them from pack"]),
        (Mixture::by_rows(), &["the mixture is empty"]),
    ] {
        assert_says(run(Witness::default().train(Pipeline::read(mixture)), 2).unwrap_err(), parts);
    }
}

#[test]
fn each_named_set_has_the_result_that_it_has_alone() {
    let set = |first: i64| Source::batches([numbers(first..first + first / 10)]);
    let trainer = || {
        counting(60).batch(20).train(|vars| network(vars, false), Sgd::new(0.05)).epochs(2).micro_batches(2)
    };
    let alone =
        [100, 300].map(|first| run(trainer().eval_on(set(first)), 1).unwrap().evaluations.pop().unwrap());
    let scratch = Scratch::new();
    let both = trainer().eval_set("near", set(100)).eval_set("far", set(300)).out(scratch.path("run"));
    let report =
        run(both.callback(EarlyStopping::new(Goal::lowest("far/loss"), 9).keep_last_weights()), 3).unwrap();
    let last = report.evaluations.last().unwrap();
    assert_eq!(last.sets, [("near".to_owned(), alone[0].clone()), ("far".to_owned(), alone[1].clone())]);
    assert_eq!([last.loss, last.metric("far/loss").unwrap()], [alone[0].loss, alone[1].loss]);
    assert_eq!(scratch.json("run/eval.json")["sets"]["far"]["rows"], 30);
    assert_says(run(trainer().eval_set("a/b", set(100)), 1).unwrap_err(), &["\"a/b\"", "no slash"]);
}
