//! Joining a second table, held whole or divided among the workers.

use std::sync::Arc;

use epochflow::Trainer;
use epochflow::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringArray};
use epochflow::arrow::datatypes::Int64Type;
use epochflow::data::{Join, RepeatedKeys, Unmatched};
use epochflow::prelude::*;
use epochflow::reports::Report;

use crate::processes::Scratch;
use crate::support::*;

/// Has the keys as text, each with its price.
fn prices(rows: impl IntoIterator<Item = (i64, i64)>) -> RecordBatch {
    let (keys, prices): (Vec<_>, Vec<_>) =
        rows.into_iter().map(|(key, price)| (key.to_string(), price)).unzip();
    table([
        ("id", Arc::new(StringArray::from(keys)) as ArrayRef),
        ("price", Arc::new(Int64Array::from(prices))),
    ])
}

/// The even keys below 60, in five blocks. Key 4 comes three times.
fn even_prices() -> Source {
    let blocks =
        (0..3).map(|block| prices((0..10).map(|row| 2 * (block * 10 + row)).map(|key| (key, 1000 + key))));
    Source::batches([prices([(4, 1)])].into_iter().chain(blocks).chain([prices([(4, 3)])]))
}

/// Gives the model each row's price as its value, or minus its key if it has none.
fn priced(join: Join, witness: &Witness) -> Trainer {
    let rows = Source::batches((0..6).map(|block| numbers(block * 10..block * 10 + 10)));
    let pipeline = Pipeline::read(rows).join(join.right_on("id")).map(|samples| {
        let prices = samples.column("price")?.as_primitive::<Int64Type>();
        Ok(numbers(prices.iter().zip(values(samples)).map(|(price, key)| price.unwrap_or(-key))))
    });
    witness.train(pipeline.batch(8)).micro_batches(3)
}

/// Runs with the table whole in one process, and divided over three.
fn both_ways(join: Join) -> [Result<(Vec<i64>, Report)>; 2] {
    [1, 3].map(|processes| {
        let witness = Witness::default();
        let report =
            run_over_tcp(processes, 2, |_| priced(join.clone().broadcast_bytes(0), &witness)).remove(0)?;
        Ok((sorted(witness.epoch(0)), report))
    })
}

#[test]
fn unmatched_and_repeated_keys_follow_their_rules_wherever_the_table_is() {
    let join = || Join::new(even_prices(), "value");
    for (repeated, four) in [(RepeatedKeys::First, 1), (RepeatedKeys::Last, 3)] {
        let price = |key: i64| (key % 2 == 0).then_some(if key == 4 { four } else { 1000 + key });
        for found in both_ways(join().repeated_keys(repeated).unmatched(Unmatched::Null)) {
            assert_eq!(found.unwrap().0, sorted((0..60).map(|key| price(key).unwrap_or(-key)).collect()));
        }
        for found in both_ways(join().repeated_keys(repeated).unmatched(Unmatched::Drop)) {
            let (values, report) = found.unwrap();
            assert_eq!(
                (values, report.epochs[0].audit.dropped),
                (sorted((0..60).filter_map(price).collect()), 30)
            );
        }
    }
    for found in both_ways(join()) {
        assert_says(
            found.unwrap_err(),
            &["the table joined on \"value\": the key 4 is in \"batch ", "Join::repeated_keys"],
        );
    }
    let one_missing = Source::batches([prices((0..60).filter(|&key| key != 37).map(|key| (key, 0)))]);
    for found in both_ways(Join::new(one_missing, "value")) {
        assert_says(
            found.unwrap_err(),
            &["\"batch 3 in memory\", row 7: its \"value\" is 37, which the joined table lacks"],
        );
    }
}

#[test]
fn a_divided_table_gives_the_same_bytes_through_resumes_and_evaluations() {
    let join = || {
        Join::new(even_prices(), "value")
            .repeated_keys(RepeatedKeys::Last)
            .unmatched(Unmatched::Drop)
            .broadcast_bytes(0)
    };
    let trainer = || priced(join(), &Witness::default()).epochs(2).eval_on(Source::batches([numbers(0..10)]));
    assert_eq!(assert_same_and_resumable(trainer).evaluations[1].rows, 5);
}

#[test]
fn a_table_that_has_changed_or_differs_between_processes_is_named() {
    let scratch = Scratch::new();
    let write =
        |name: &str, price| write_parquet(&scratch.path(name), &prices((0..60).map(|key| (key, price))), 25);
    let trainer = |name: &str| priced(Join::new(scratch.path(name), "value"), &Witness::default());
    write("prices.parquet", 1);
    run(trainer("prices.parquet").max_steps(2).out(scratch.path("run")), 1).unwrap();
    assert_says(&scratch.json("run/run.json")["joins"][0]["files"][0]["path"], &["prices.parquet"]);
    write("prices.parquet", 2);
    let error = run(trainer("prices.parquet").out(scratch.path("run")).resume(), 2).unwrap_err();
    assert_says(error, &["the table joined on \"value\": cannot resume: \"prices.parquet\" was rewritten"]);
    let mut flags = Flags::from(Cluster::workers(2));
    flags.evaluate = true;
    let scoring =
        trainer("prices.parquet").eval_on(Source::batches([numbers(0..10)])).out(scratch.path("run"));
    assert_warns(
        &in_time(move || scoring.quiet().run(flags)).unwrap(),
        &["not that of training", "was rewritten"],
    );

    write("other.parquet", 3);
    let error = run_over_tcp(2, 1, |process| trainer(["prices.parquet", "other.parquet"][process]))
        .remove(0)
        .unwrap_err();
    assert_says(error, &["its fingerprint is", "on process 1"]);
}

#[test]
fn a_join_that_cannot_work_says_why() {
    let fails = |join: Join, parts| {
        assert_says(run(Witness::default().train(counting(5).join(join)), 1).unwrap_err(), parts)
    };
    fails(Join::new(even_prices(), "value"), &["the table joined on \"value\"", "\"price\""]);
    let clash = || {
        Join::new(
            Source::batches([table([
                ("id", numbers(0..5).column(0).clone()),
                ("value", numbers(0..5).column(0).clone()),
            ])]),
            "value",
        )
        .right_on("id")
    };
    fails(clash(), &["both have a column \"value\"", "Join::prefix"]);
    let (samples, _) = collect(counting(5).join(clash().prefix("other_")), 2).unwrap();
    assert_eq!(samples.column("other_value").unwrap(), samples.column("value").unwrap());

    let witness = Witness::default();
    let later = witness
        .train(counting(5))
        .then(counting(5).join(Join::new("no-such.parquet", "value")), Sgd::new(0.1));
    assert_says(run(later, 1).unwrap_err(), &["phase 1", "no-such.parquet"]);
    assert!(witness.steps().is_empty());
}

#[test]
fn keys_keep_their_zeros_and_all_their_bits() {
    let scratch = Scratch::new();
    let join =
        || Join::new(scratch.write("zips.csv", format!("zip,price\n007,1\n7,2\n{},3\n", u64::MAX)), "zip");
    let prices = |source: Source, join| {
        let (samples, _) = collect(Pipeline::read(source).join(join), 1)?;
        Ok::<_, Error>(samples.column("price")?.as_primitive::<Int64Type>().values().to_vec())
    };
    let texts = table([("zip", Arc::new(StringArray::from(vec!["007", "7"])) as ArrayRef)]);
    assert_eq!(prices(Source::batches([texts]), join()).unwrap(), [1, 2]);
    assert_says(
        prices(scratch.write("a.csv", "zip,n\n007,1\n").into(), join()).unwrap_err(),
        &["\"007\"", "--text"],
    );
    let hashes =
        table([("zip", Arc::new(epochflow::arrow::array::UInt64Array::from(vec![7, u64::MAX])) as ArrayRef)]);
    let plain = Join::new(scratch.write("hashes.csv", format!("zip,price\n7,2\n{},3\n", u64::MAX)), "zip");
    assert_eq!(prices(Source::batches([hashes]), plain).unwrap(), [2, 3]);
}

#[test]
fn an_evaluation_may_join_its_own_table_and_a_resume_needs_the_same_joins() {
    use epochflow::operators::Stages;
    let witness = Witness::default();
    let seen = Arc::new(std::sync::Mutex::new(std::collections::BTreeSet::new()));
    let noted = seen.clone();
    let pipeline = counting(4)
        .operator(|stream, flow| {
            let price = if flow.is_training() { 1 } else { 2 };
            let table = Source::batches([prices((0..4).map(|key| (key, price)))]);
            stream.join_samples(flow, &Join::new(table, "value").right_on("id"))
        })
        .map(move |samples| {
            noted
                .lock()
                .unwrap()
                .extend(samples.column("price")?.as_primitive::<Int64Type>().values().iter().copied());
            Ok(samples.records().clone())
        });
    let scratch = Scratch::new();
    run(witness.train(pipeline).eval_on(Source::batches([numbers(0..4)])).out(scratch.path("run")), 2)
        .unwrap();
    assert_eq!(Vec::from_iter(seen.lock().unwrap().clone()), [1, 2]);
    let without = witness.train(counting(4)).epochs(2).out(scratch.path("run")).resume();
    assert_says(run(without, 2).unwrap_err(), &["the number of joins was 1 and is now 0"]);
}
