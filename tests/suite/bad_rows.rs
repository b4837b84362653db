//! Nulls follow their rule, and bad rows are named, or skipped and counted.

use std::fs;
use std::io::Write;

use epochflow::data::Nulls;
use epochflow::prelude::*;

use crate::formats::{digits, expected};
use crate::processes::Scratch;
use crate::resume::check_every_step;
use crate::support::*;

const HOLES: &str = r#"{"x": [1, 2], "label": 0}
{"x": [3, 4], "label": null}
{"x": [5, null], "label": 1}
{"x": null, "label": 1}
"#;

#[test]
fn nulls_follow_their_rule_and_are_never_a_silent_zero() {
    let scratch = Scratch::new();
    let source = Source::from(scratch.write("holes.jsonl", HOLES));
    let with = |rule| rows_of(source.clone().expect_width("x", 2).nulls("*", rule));
    assert_eq!(with(Nulls::fill(9)).unwrap(), ["[1, 2]|0", "[3, 4]|9", "[5, 9]|1", "[9, 9]|1"]);
    assert_eq!(with(Nulls::Nan).unwrap()[1..], ["[3.0, 4.0]|NaN", "[5.0, NaN]|1.0", "[NaN, NaN]|1.0"]);
    assert_eq!(with(Nulls::Skip).unwrap(), ["[1, 2]|0"]);
    assert_says(with(Nulls::Error).unwrap_err(), &["holes.jsonl\", row 1: column \"label\" holds a null"]);
    assert_says(rows_of(source.clone().nulls("label", Nulls::fill("x"))).unwrap_err(), &["cannot take"]);
    assert!(collect(Pipeline::read(source), 1).unwrap().0.classes("label", 2).is_err());
}

#[test]
fn bad_rows_are_counted_over_all_workers_up_to_the_limit() {
    let scratch = Scratch::new();
    for (name, bad) in [("a", r#"{"x": [1], "label": 0}"#), ("b", r#"{"x": [1, 2], "label": 7}"#), ("c", "{")]
    {
        scratch.write(&format!("data/{name}.jsonl"), format!("{}\n{bad}\n", HOLES.lines().next().unwrap()));
    }
    let source = |most| {
        Source::from(scratch.path("data")).expect_width("x", 2).expect_classes("label", 2).skip_bad_rows(most)
    };
    for workers in [1, 3] {
        let (samples, report) = collect(Pipeline::read(source(3)), workers).unwrap();
        assert_eq!(
            (samples.ids(), report.epochs[0].audit.bad, report.epochs[0].audit.dropped),
            (&[0, 2, 4][..], 3, 3)
        );
        assert_says(report.warnings.concat(), &["3 of the rows", "a.jsonl\", row 1", "c.jsonl\", row 1"]);
        assert_says(collect(Pipeline::read(source(2)), workers).unwrap_err(), &["--skip-bad-rows 2 allows"]);
    }
    fs::remove_file(scratch.path("data/c.jsonl")).unwrap();
    assert_says(
        collect(Pipeline::read(source(0)), 1).unwrap_err(),
        &["a.jsonl\", row 1: column \"x\" has a width of 1"],
    );
}

#[test]
fn a_run_that_skips_bad_rows_resumes_at_every_step() {
    let scratch = Scratch::new();
    for file in 0..6 {
        let cell = |row: i64| if row % 9 == 4 { "oops\n".to_owned() } else { format!("{row}\n") };
        scratch.write(
            &format!("data/{file}.csv"),
            "value\n".to_owned() + &(20 * file..20 * file + 20).map(cell).collect::<String>(),
        );
    }
    let data =
        || Pipeline::read(Source::from(scratch.path("data")).skip_bad_rows(13)).shuffle_buffer(60).batch(3);
    check_every_step(|| {
        data().train(|vars| crate::gradients::network(vars, false), Adam::new(0.01)).steps(25)
    });
}

#[test]
fn a_tfrecord_with_a_flipped_byte_or_a_cut_tail_is_named_or_skipped() {
    let scratch = Scratch::new();
    let whole = fs::read(fixture("examples.tfrecord")).unwrap();
    let second = 16 + usize::from(whole[0]);
    let flipped = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    packed.write_all(&whole).unwrap();
    let packed = packed.finish().unwrap();
    for (bytes, message, lost) in [
        (flipped(second + 20), format!("row 1: the record at byte {second} does not match its checksum"), 1),
        (flipped(second + 3), format!("row 1: the record at byte {second} has a damaged length"), 1),
        (flipped(0), "row 0: the record at byte 0 has a damaged length".to_owned(), 0),
        (whole[..whole.len() - 5].to_vec(), "is cut short".to_owned(), 22),
        (packed[..packed.len() - 15].to_vec(), "cannot be unpacked past byte".to_owned(), 22),
    ] {
        let source = Source::from(scratch.write("x.tfrecord", bytes));
        assert_says(digits("", source.clone()).unwrap_err(), &["x.tfrecord", &message]);
        assert_eq!(
            digits("", source.skip_bad_rows(1)).unwrap(),
            expected((0..23).filter(|&row| row != lost))
        );
    }
    assert_says(digits("", fixture("by-5.tfrecord.gz").into()).unwrap_err(), &["--prebatch-size", "5 rows"]);
}
