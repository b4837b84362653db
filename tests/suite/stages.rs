//! Stages on several threads, and the bad rows that they declare.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use epochflow::prelude::*;

use crate::resume::check_every_step;
use crate::support::*;

#[test]
fn a_slow_stage_takes_more_threads_and_gives_the_same_steps() {
    let files = counting_files(&[150, 90], 5);
    let train = |readers: usize, pause: u64| {
        let threads = Arc::new(Mutex::new(HashSet::new()));
        let seen = threads.clone();
        let slow = move |samples: &Samples| {
            seen.lock().unwrap().insert(std::thread::current().id());
            // Later chunks overtake earlier ones.
            std::thread::sleep(Duration::from_millis(pause * (1 + values(samples)[0] as u64 % 3)));
            Ok(mask(samples, |value| value % 7 > 0))
        };
        let witness = Witness::default();
        let pipeline = Pipeline::read(Source::from(files.path()).readers(readers))
            .filter(slow)
            .shuffle_buffer(100)
            .batch(9);
        run(witness.train(pipeline).epochs(2), 1).unwrap();
        (witness.micro_batches(), threads.lock().unwrap().len())
    };
    let (expected, _) = train(1, 0);
    let (found, threads) = train(6, 8);
    assert!(found == expected && threads >= 3, "{threads} threads");
}

fn refusing(source: Source) -> Pipeline {
    let one = |samples: &Samples| match values(samples).iter().position(|value| value % 10 == 3) {
        Some(row) => Err(samples.error(row, "it ends with 3")),
        None => Ok(samples.records().clone()),
    };
    let several = |samples: &Samples| {
        let rows: Vec<_> = (0..samples.len()).filter(|&row| values(samples)[row] % 10 == 7).collect();
        if rows.is_empty() {
            Ok(mask(samples, |value| value > 0))
        } else {
            Err(samples.errors(&rows, "it ends with 7"))
        }
    };
    Pipeline::read(source).map(one).shuffle_buffer(20).filter(several).batch(4)
}

#[test]
fn a_stage_declares_bad_rows_which_are_skipped_up_to_the_limit() {
    let files = counting_files(&[30], 10);
    let source = Source::from(files.path());
    for workers in [1, 3] {
        let witness = Witness::default();
        let report = run(witness.train(refusing(source.clone().skip_bad_rows(6))), workers).unwrap();
        assert_eq!(
            sorted(witness.epoch(0)),
            (1..30).filter(|value| ![3, 7].contains(&(value % 10))).collect::<Vec<_>>()
        );
        assert_eq!((report.epochs[0].audit.bad, report.epochs[0].audit.dropped), (6, 7));
        assert_says(
            run(witness.train(refusing(source.clone().skip_bad_rows(5))), workers).unwrap_err(),
            &["--skip-bad-rows"],
        );
    }
    assert_says(
        run(Witness::default().train(refusing(source.clone())), 1).unwrap_err(),
        &["3: it ends with 3"],
    );
    let broken = Pipeline::read(source.clone().skip_bad_rows(99)).map(|_| Err(Error::user("no row's fault")));
    assert_says(run(Witness::default().train(broken), 1).unwrap_err(), &["no row's fault"]);
    check_every_step(|| Witness::default().train(refusing(source.clone().skip_bad_rows(6))).epochs(3));
}
