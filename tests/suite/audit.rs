//! Operators that repeat or lose a row, planted at each place in the dataflow.

use epochflow::operators::{Flow, SampleStream};
use epochflow::prelude::*;
use epochflow::timely::dataflow::operators::vec::Map;
use epochflow::{ErrorKind, Trainer};

use crate::support::*;

/// In epoch 1, loses and repeats the rows with these values, and maybe says so.
#[derive(Clone, Copy)]
struct Fault {
    lost: i64,
    repeated: i64,
    declared: bool,
}

impl Fault {
    fn wire<'scope>(self, stream: SampleStream<'scope>, flow: &Flow<'scope>) -> SampleStream<'scope> {
        let ledger = flow.ledger();
        stream.flat_map(move |samples| {
            let only = |wanted| {
                samples.split(&mask(&samples, |value| samples.epoch() == 1 && value == wanted)).unwrap()
            };
            let (lost, kept) = only(self.lost);
            let (repeated, _) = only(self.repeated);
            if self.declared {
                ledger.dropped(&lost);
                ledger.added(&repeated);
            }
            [kept, repeated]
        })
    }

    fn planted(self, place: usize, files: &tempfile::TempDir) -> Trainer {
        let plant = |at, pipeline: Pipeline| match at == place {
            true => pipeline.operator(move |stream, flow| self.wire(stream, flow)),
            false => pipeline,
        };
        let shuffled = plant(0, Pipeline::read(files.path())).shuffle_buffer(30);
        Witness::default().train(plant(2, plant(1, shuffled).batch(8))).epochs(3)
    }
}

fn assert_caught(lost: i64, repeated: i64, verdict: &str) {
    let files = counting_files(&[20, 40], 10);
    let fault = Fault { lost, repeated, declared: false };
    for place in 0..3 {
        let mut outcomes = vec![run(fault.planted(place, &files), 1), run(fault.planted(place, &files), 3)];
        outcomes.extend(run_over_tcp(2, 1, |_| fault.planted(place, &files)));
        for error in outcomes.into_iter().map(Result::unwrap_err) {
            assert_eq!((error.kind(), error.exit_status()), (ErrorKind::Audit, 2), "{error}");
            assert_says(error, &["audit of epoch 1", verdict]);
        }
    }
}

#[test]
fn a_repeated_row_fails_the_run_and_is_named() {
    assert_caught(-1, 37, "001.parquet\", row 17 was repeated");
}

#[test]
fn a_lost_row_fails_the_run_and_is_named() {
    assert_caught(5, -1, "000.parquet\", row 5 was lost");
}

#[test]
fn a_loss_and_a_repeat_in_one_block_do_not_cancel() {
    assert_caught(31, 32, "001.parquet\", rows 10 to 19, some were lost and as many repeated");
}

#[test]
fn declared_changes_pass_and_are_counted() {
    let files = counting_files(&[20, 40], 10);
    for place in 0..3 {
        let report = run(Fault { lost: 5, repeated: 37, declared: true }.planted(place, &files), 2).unwrap();
        let counts: Vec<_> =
            report.epochs.iter().map(|one| (one.rows, one.audit.dropped, one.audit.added)).collect();
        assert_eq!(counts, [(60, 0, 0), (60, 1, 1), (60, 0, 0)]);
    }
}

#[test]
fn an_operator_that_swallows_everything_is_caught_rather_than_waited_for() {
    let pipeline = counting(50).batch(8).operator(|stream, _| stream.flat_map(|_| None));
    assert_says(run(Witness::default().train(pipeline), 2).unwrap_err(), &["epoch 0", "50 of", "were lost"]);
}
