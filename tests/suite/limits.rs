//! The stated limits are those that hold, and one of the host's is named before it ends a run.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use epochflow::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use epochflow::arrow::ipc::CompressionType;
use epochflow::arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use epochflow::data::Nulls;
use epochflow::prelude::*;

use crate::processes::Scratch;
use crate::support::*;

const MOST_COLUMNS: usize = 200_000;

#[test]
fn as_many_columns_as_the_limit_are_read_and_one_more_is_refused() {
    let scratch = Scratch::new();
    for columns in [MOST_COLUMNS, MOST_COLUMNS + 1] {
        let joined = |each: fn(usize) -> String| (0..columns).map(each).collect::<Vec<_>>().join(",");
        scratch.write("wide.jsonl", format!("{{{}}}\n", joined(|at| format!("\"c{at}\":{at}"))));
        scratch.write(
            "wide.csv",
            format!("{}\n{}\n", joined(|at| format!("c{at}")), joined(|at| at.to_string())),
        );
        for name in ["wide.jsonl", "wide.csv"] {
            let ended = scratch.tool(&format!("inspect {name}"));
            match columns {
                MOST_COLUMNS => assert_says(ended.succeeded().stdout, &["columns: 200000", "c199999: Int64"]),
                _ => ended.failed(2, &[name, "200000"]),
            }
        }
    }
    let one = Arc::new(Int64Array::from(vec![1])) as ArrayRef;
    let wide = table((0..=MOST_COLUMNS).map(|at| (format!("c{at}"), one.clone())));
    assert_says(rows_of(Source::batches([wide.clone()])).unwrap_err(), &["200001 columns"]);
    assert_eq!(rows_of(Source::batches([wide]).columns(["c7"])).unwrap(), ["1"]);
}

#[test]
fn a_line_with_more_fields_than_the_limit_is_still_judged_by_all() {
    let scratch = Scratch::new();
    let commas = ",".repeat(2 * MOST_COLUMNS);
    let file = |end: &str| scratch.write("long.csv", format!("a,b\n1,2\n3,4{commas}{end}\n5,6\n7,8\n"));
    assert_eq!(rows_of(file("")).unwrap(), ["1|2", "3|4", "5|6", "7|8"]);
    assert_says(rows_of(file("9,")).unwrap_err(), &["line 3", "has 400003 fields"]);
}

#[test]
fn json_takes_a_keys_last_value_and_leaves_no_half_of_a_bad_line() {
    let scratch = Scratch::new();
    let lines = [
        r#"{"a":[1,true],"b":{"c":"x"},"a":[3]}"#,
        r#"{"a":[4,5],"b":{"c":"y"},"#,
        r#"{"b":{"c":"z"},"a":{}}"#,
        r#"{"b":{"c":7}}"#,
    ];
    let file = scratch.write("odd.jsonl", lines.join("\n"));
    assert_eq!(rows_of(Source::from(file).skip_bad_rows(2)).unwrap(), ["[3]|{c: x}", "null|{c: 7}"]);
}

fn arrow_stream(records: &RecordBatch, compression: Option<CompressionType>) -> Vec<u8> {
    let options = IpcWriteOptions::default().try_with_compression(compression).unwrap();
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), &records.schema(), options).unwrap();
    writer.write(records).unwrap();
    writer.into_inner().unwrap()
}

#[test]
fn a_compressed_arrow_batch_past_the_limit_is_refused() {
    let scratch = Scratch::new();
    // The zeros are never written, so they take no memory.
    let zeros = table([("value", Arc::new(Int64Array::from(vec![0; 282_000_000])) as ArrayRef)]);
    let file = scratch.write("large.arrows", arrow_stream(&zeros, Some(CompressionType::ZSTD)));
    assert_says(rows_of(file).unwrap_err(), &["large.arrows", "unpacks to over 2 GiB"]);
}

#[test]
fn another_byte_order_and_lzo_are_refused_by_name() {
    assert_says(rows_of(fixture("big-endian.arrows")).unwrap_err(), &["another byte order"]);
    let scratch = Scratch::new();
    write_parquet(&scratch.path("plain"), &numbers(0..3), 3);
    // In the footer, a column's codec follows its name.
    let mut bytes = scratch.bytes("plain");
    let name = bytes.windows(7).position(|window| window == b"value\x15\x00").unwrap();
    bytes[name + 6] = 6;
    assert_says(rows_of(scratch.write("lzo.parquet", bytes)).unwrap_err(), &["column \"value\"", "LZO"]);
}

#[test]
fn every_level_of_zlib_is_unpacked_and_text_that_looks_like_it_is_not() {
    let scratch = Scratch::new();
    let plain = fixture("examples.tfrecord");
    for level in 1..=9 {
        let file = File::create(scratch.path("packed")).unwrap();
        let mut packed = flate2::write::ZlibEncoder::new(file, flate2::Compression::new(level));
        packed.write_all(&std::fs::read(&plain).unwrap()).and_then(|()| packed.try_finish()).unwrap();
        assert_eq!(rows_of(scratch.path("packed")).unwrap(), rows_of(&*plain).unwrap(), "{level}");
    }
    assert_eq!(rows_of(scratch.write("squares.csv", "x^2,y\n4,2\n9,3\n")).unwrap(), ["4|2", "9|3"]);
}

#[test]
fn predicting_refuses_a_rule_for_a_column_that_training_never_had() {
    let scratch = Scratch::new();
    scratch.write("train.csv", "value,label\n1,0\n2,1\n");
    let predict = |column: &str| {
        let model = |vars: &Vars| Ok(Constant(vars.parameter("weight", &[], Init::Constant(0.0))));
        let source = Source::from(scratch.path("train.csv"));
        let trainer =
            |source| Pipeline::read(source).batch(2).train(model, Sgd::new(0.1)).out(scratch.path("run"));
        run(trainer(source.clone()).resume(), 1).unwrap();
        let mut flags = Flags::from(Cluster::workers(1));
        flags.predict = true;
        flags.replace_predictions = true;
        flags.eval = vec![scratch.write("new.csv", "value\n3\n")];
        let trainer = trainer(source.nulls(column, Nulls::Skip)).quiet();
        in_time(move || trainer.run(flags))
    };
    predict("label").unwrap();
    assert_says(predict("xx").unwrap_err(), &["--nulls", "no column \"xx\""]);

    struct Constant(Tensor);
    impl Model for Constant {
        fn loss(&self, _: &MicroBatch) -> Result<Loss> {
            Loss::global(&self.0)
        }

        fn predict(&self, batch: &MicroBatch) -> Result<Predictions> {
            Predictions::new().tensor("guess", &batch.floats("value", 1)?)
        }
    }
}

#[test]
fn too_few_descriptors_for_following_files_and_too_many_threads_are_warned_of() {
    let scratch = Scratch::new();
    let image = std::fs::read(fixture("folders/ant/00.png")).unwrap();
    (0..70).for_each(|at| drop(scratch.write(&format!("images/{}/{at}.png", at % 2), &image)));
    let ended =
        scratch.start_after("--train images --follow-files --max-steps 0", "ulimit -n 256; exec").wait();
    assert_says(
        ended.stderr,
        &["warning: with a limit of 256 open files", "only 64 of the 70", "280 with ulimit"],
    );

    let plan = epochflow::operators::Plan::new(Source::batches([numbers(0..4)])).unwrap();
    assert_says(plan.threads_per_worker(4096).warnings().concat(), &["--threads-per-worker is 4096"]);
}

#[test]
fn a_peer_takes_three_descriptors_and_the_soft_limit_is_raised() {
    let scratch = Scratch::new();
    let flags = format!("--max-steps 1 --batch-size 24 {}", scratch.hosts(12));
    let start = |index, limit| {
        scratch
            .start_after(&format!("{flags} -p {index}"), &format!("ulimit -Sn 20; ulimit -Hn {limit}; exec"))
    };
    let all: Vec<_> = (0..12).map(|index| start(index, 100)).collect();
    all.into_iter().for_each(|process| drop(process.wait().succeeded()));
    start(0, 99).wait().failed(2, &["12 processes need 100 open files", "ulimit -Hn"]);
}

#[test]
fn the_list_of_files_is_saved_once_and_footers_that_are_not_kept_are_read_again() {
    let scratch = Scratch::new();
    let index_bytes = |files: i64| {
        let data = counting_files(&vec![1; files as usize], 1);
        let witness = Witness::default();
        let out = files.to_string();
        run(
            witness.train(Pipeline::read(data.path()).batch(files as u64)).epochs(2).out(scratch.path(&out)),
            1,
        )
        .unwrap();
        assert_eq!(witness.epoch(1), all(0..files));
        assert_eq!(scratch.path(&out).join("listings").read_dir().unwrap().count(), 1);
        scratch.bytes(&format!("{out}/checkpoints/step-000000000002/index.json")).len()
    };
    // The footers of so many do not all stay in memory.
    assert!(index_bytes(8000) < index_bytes(2) + 200);
}
