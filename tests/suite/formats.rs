//! Files that the real tools wrote (tests/fixtures/write.py) give the rows that went into them.

use std::fs;
use std::sync::Arc;

use epochflow::ErrorKind;
use epochflow::arrow::array::*;
use epochflow::arrow::datatypes::*;
use epochflow::arrow::ipc::writer::FileWriter;
use epochflow::data::{Format, Pixels};
use epochflow::prelude::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::processes::Scratch;
use crate::support::*;

pub const FILES: [&str; 20] = [
    "pandas.parquet",
    "pandas.feather",
    "pandas.jsonl",
    "pandas.csv",
    "pandas.csv.gz",
    "pandas.csv.bz2",
    "pandas.csv.xz",
    "pandas.csv.zst",
    "pandas.csv.zip",
    "utf16.tsv",
    "stream.arrows",
    "polars.arrow",
    "stored.npz",
    "fortran.npz",
    "records.npy",
    "examples.tfrecord",
    "png.tfrecord.zlib",
    "by-5.tfrecord.gz",
    "petastorm.parquet",
    "petastorm-compressed.parquet",
];

/// Each row's pixels, and then its label.
pub fn expected(rows: impl IntoIterator<Item = i64>) -> Vec<f32> {
    let row = |row: i64| {
        (0..16).map(move |at| (7 * row + 3 * at * at) % 256 * i64::from((row + at) % 3 > 0)).chain([row % 3])
    };
    rows.into_iter().flat_map(row).map(|value| value as f32).collect()
}

pub fn by_label() -> impl Iterator<Item = i64> {
    (0..3).flat_map(|label| (label..23).step_by(3))
}

/// `name` is the fixture that `source` holds.
pub fn digits(name: &str, source: Source) -> Result<Vec<f32>> {
    let image = if name.contains("sv") { "pixel*" } else { "image" };
    let source = if name.starts_with("by-5") { source.prebatch_size(5) } else { source };
    let (samples, _) = collect(
        Pipeline::read(source.columns([image, "label"])).decode_images(image, Pixels::grey(4, 4)),
        2,
    )?;
    Ok(Tensor::cat(&[samples.floats(image, 16)?, samples.floats("label", 1)?], 1).view([-1]).try_into()?)
}

#[test]
fn every_format_gives_the_same_rows_whatever_it_is_called() {
    let scratch = Scratch::new();
    for name in FILES {
        assert_eq!(digits(name, fixture(name).into()).unwrap(), expected(0..23), "{name}");
        if name != "records.npy" {
            let nameless = scratch.write("part-00000", fs::read(fixture(name)).unwrap());
            assert_eq!(digits(name, nameless.into()).unwrap(), expected(0..23), "{name}");
        }
    }
    assert_eq!(digits("", fixture("shards").into()).unwrap(), expected(0..23));
    for name in ["spark", "folders", "folders/*/*.png"] {
        assert_eq!(digits("", fixture(name).into()).unwrap(), expected(by_label()), "{name}");
    }
    let misnamed = scratch.write("table.parquet", "a,b\n1,2\n");
    assert_says(rows_of(&misnamed).unwrap_err(), &["cannot be read as Parquet"]);
    assert_eq!(rows_of(Source::from(&misnamed).format(Format::Csv)).unwrap(), ["1|2"]);
    assert_eq!(
        rows_of(Source::from(fixture("records.npy")).columns(["day", "name"])).unwrap()[0],
        "2024-02-29|Zoë"
    );
    assert_says(rows_of(fixture("stored.npz")).unwrap_err(), &["\"pickled\"", "never loaded"]);
}

#[test]
fn formats_mix_and_columns_widen_without_loss() {
    let mixed = ["pandas.parquet", "polars.arrow", "pandas.jsonl", "examples.tfrecord"].map(fixture);
    assert_eq!(digits("", Source::files(mixed)).unwrap(), expected(0..23).repeat(4));

    let pair = |left: ArrayRef, right: ArrayRef| {
        rows_of(Source::batches([table([("x", left)]), table([("X ", right)])]))
    };
    let [byte, short]: [ArrayRef; 2] =
        [Arc::new(UInt8Array::from(vec![200])), Arc::new(Int8Array::from(vec![-1]))];
    assert_eq!(pair(byte.clone(), short).unwrap(), ["200", "-1"]);
    let (real, large): (ArrayRef, ArrayRef) =
        (Arc::new(Float32Array::from(vec![0.5])), Arc::new(Int32Array::from(vec![16_777_217])));
    assert_eq!(pair(real.clone(), large).unwrap(), ["0.5", "16777217.0"]);
    assert_says(
        pair(real, Arc::new(Int64Array::from(vec![(1 << 53) + 1]))).unwrap_err(),
        &["batch 1", "a float would round"],
    );
    assert_says(
        pair(Arc::new(UInt64Array::from(vec![u64::MAX])), Arc::new(Int64Array::from(vec![-1]))).unwrap_err(),
        &["batch 0"],
    );
    assert_says(
        pair(byte, Arc::new(StringArray::from(vec!["a"]))).unwrap_err(),
        &["is Utf8, but UInt8 in \"batch 0"],
    );
}

#[test]
fn markers_and_leftovers_are_ignored_and_directories_give_columns() {
    let scratch = Scratch::new();
    for (name, value) in [
        ("t/label=0/a", 5),
        ("t/label=1/a", 6),
        ("t/_temporary/0/label=1/a", 6),
        ("t/label=1/a._COPYING_", 6),
    ] {
        write_parquet(&scratch.write(name, ""), &numbers([value]), 1);
    }
    ["t/_SUCCESS", "t/label=0/.a.crc", "t/README.md"]
        .into_iter()
        .for_each(|name| drop(scratch.write(name, "x")));
    assert_eq!(rows_of(scratch.path("t")).unwrap(), ["5|0", "6|1"]);
    assert_eq!(rows_of(scratch.path("t/label=1")).unwrap(), ["6"]);
    assert_eq!(
        rows_of(Source::from(scratch.path("t/label=1/a")).columns(["value", "label"])).unwrap(),
        ["6|1"]
    );
    assert_eq!(rows_of(fixture("spark-csv")).unwrap(), ["2|back\\slash|null", "1|say \"hi\", twice|a/b:c"]);

    for (marker, kind) in [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")] {
        scratch.write(&format!("lakes/{kind}/{marker}"), "{}");
        write_parquet(&scratch.write(&format!("lakes/{kind}/data/a.parquet"), ""), &numbers([1]), 1);
        let root = if kind == "Delta" { ".." } else { "" };
        for below in [root, "data", "data/*.parquet", "data/a.parquet"] {
            let kind_named = if below == ".." { "table" } else { kind };
            assert_says(
                rows_of(scratch.path(&format!("lakes/{kind}/{below}"))).unwrap_err(),
                &[kind_named, "superseded"],
            );
        }
    }
}

#[test]
fn images_are_pillows_and_keep_their_labels_in_held_out_folders() {
    let theirs = collect(Pipeline::read(fixture("colours.npz")), 1).unwrap().0;
    for (name, pixels, len) in [("rgb", Pixels::rgb(16, 16), 768), ("small", Pixels::grey(8, 8), 64)] {
        let ours =
            collect(Pipeline::read(fixture("colours.jpg")).decode_images("image", pixels), 1).unwrap().0;
        assert_close(&ours.floats("image", len).unwrap(), &theirs.floats(name, len).unwrap(), 2.0, name);
    }

    let (scratch, jpeg) = (Scratch::new(), fs::read(fixture("colours.jpg")).unwrap());
    scratch.write("held/cat/whole.jpg", &jpeg);
    scratch.write("held/cat/cut.jpg", &jpeg[..jpeg.len() - 20]);
    let model = |vars: &Vars| {
        let zero = vars.parameter("zero", &[], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| Loss::per_row(&(batch.floats("label", 1)? + &zero)))
    };
    let trainer = |skipped| {
        let data = Pipeline::read(fixture("folders")).decode_images("image", Pixels::rgb(2, 2));
        data.train(model, Sgd::new(0.0)).eval_on(Source::from(scratch.path("held")).skip_bad_rows(skipped))
    };
    assert_says(run(trainer(0), 2).unwrap_err(), &["cut.jpg", "cut short"]);
    let report = run(trainer(1).out(scratch.path("run")), 2).unwrap();
    assert_eq!(report.weights.fitted().classes(), ["ant", "bee", "cat"]);
    let (mut flags, scoring) =
        (Flags::from(Cluster::workers(1)), trainer(1).out(scratch.path("run")).quiet());
    flags.evaluate = true;
    for report in [report, in_time(|| scoring.run(flags)).unwrap()] {
        assert_eq!(
            (report.evaluations[0].loss, report.evaluations[0].rows, report.evaluations[0].bad_rows),
            (2.0, 1, 1)
        );
    }
}

#[test]
fn large_groups_and_long_files_are_cut_into_blocks_and_lose_no_row() {
    let (scratch, rows) = (Scratch::new(), 700_000);
    let mut writer = FileWriter::try_new(Vec::new(), numbers([0]).schema_ref()).unwrap();
    writer.write(&numbers(0..rows)).unwrap();
    scratch.write("a.arrow", writer.into_inner().unwrap());
    scratch.write(
        "b.csv",
        (0..rows)
            .fold("value,note\n".to_owned(), |text, row| text + &format!("{row},\"a\n{}\"\r\n", row % 7)),
    );
    scratch.write("c.jsonl", (0..rows).map(|row| format!("{{\"value\": {row}}}\n")).collect::<String>());
    write_parquet(&scratch.path("d.parquet"), &numbers(0..rows), rows as usize);
    for name in ["a.arrow", "b.csv", "c.jsonl", "d.parquet"] {
        let (samples, _) = collect(Pipeline::read(scratch.path(name)), 3).unwrap();
        assert!(values(&samples) == all(0..rows), "{name}");
        assert!(!scratch.tool(&format!("inspect {name}")).succeeded().stdout.contains("blocks: 1,"));
    }
}

#[test]
fn a_damaged_file_of_any_format_is_read_or_refused_by_name() {
    let scratch = Scratch::new();
    let config =
        Config { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    for name in FILES {
        let whole = fs::read(fixture(name)).unwrap();
        let damage = (
            prop::collection::vec(
                (0..whole.len(), prop::sample::select(vec![0, 1, 0x7f, 0x80, 0xff, b'"'])),
                1..4,
            ),
            0..4 * whole.len(),
        );
        let outcome = TestRunner::new(config.clone()).run(&damage, |(changes, len)| {
            let mut bytes = whole.clone();
            changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            bytes.truncate(len);
            match digits(name, scratch.write(name, bytes).into()) {
                Err(error) => prop_assert!(error.kind() == ErrorKind::Data, "{name}: {error}"),
                Ok(values) => {
                    prop_assert!(!name.contains("tfrecord") || expected(0..23).starts_with(&values))
                }
            }
            Ok(())
        });
        outcome.unwrap();
    }
}

#[test]
fn sizes_past_the_limits_are_refused() {
    let scratch = Scratch::new();
    let npy = |header: &str| {
        [&b"\x93NUMPY\x01\x00"[..], &(header.len() as u16).to_le_bytes(), header.as_bytes()].concat()
    };
    let length = (1_u64 << 40).to_le_bytes();
    let record =
        [&length[..], &crc32c::crc32c(&length).rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes()]
            .concat();
    let long_line = scratch.write("long.csv", "a,b\n1,2\n3,4\n5,6\n\"".to_owned() + &"x".repeat(9000));
    fs::File::options().write(true).open(&long_line).unwrap().set_len(1 << 34).unwrap();
    for (path, message) in [
        (
            scratch.write(
                "rows.npy",
                npy("{'descr': '<f8', 'fortran_order': False, 'shape': (99999999999999, 9), }\n"),
            ),
            "are not its 0 bytes",
        ),
        (scratch.write("nested.npy", npy(&"[".repeat(900))), "nested too deeply"),
        (scratch.write("header.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff"), "a header of"),
        (scratch.write("record", record), "past the limit"),
        (
            scratch.write("deep.jsonl", format!("{{\"a\": {}1{}}}", "[".repeat(40), "]".repeat(40))),
            "over 32 levels",
        ),
        (scratch.write("deeper.jsonl", format!("{{\"a\": {}", "[".repeat(99_999))), "recursion limit"),
        (
            scratch
                .write("bomb.csv.zst", zstd::encode_all(&vec![b'\n'; 1 << 26][..], 1).unwrap().repeat(999)),
            "unpack it yourself",
        ),
        (long_line, "no record ends within 256 MiB"),
    ] {
        assert_says(rows_of(&path).unwrap_err(), &[path.file_name().unwrap().to_str().unwrap(), message]);
    }
}

#[test]
fn small_data_is_decoded_once_within_the_budget_and_still_reshuffled() {
    struct Counting(Arc<std::sync::atomic::AtomicU64>, i64);
    impl epochflow::data::Table for Counting {
        fn name(&self) -> String {
            format!("table {}", self.1)
        }
        fn schema(&self) -> SchemaRef {
            numbers([0]).schema()
        }
        fn rows(&self) -> u64 {
            1000
        }
        fn fingerprint(&self) -> u64 {
            0
        }
        fn read(&self, rows: std::ops::Range<u64>, _: &[&str]) -> Result<RecordBatch> {
            self.0.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
            Ok(numbers(rows.map(|row| 1000 * self.1 + row as i64)))
        }
    }
    let [none, half, whole] = [0, 45_000, 1 << 20].map(|budget| {
        let (reads, witness) = (Arc::default(), Witness::default());
        let source = Source::tables((0..10).map(|at| Counting(Arc::clone(&reads), at))).cache_bytes(budget);
        run(witness.train(Pipeline::read(source).batch(500)).epochs(3), 1).unwrap();
        assert!(witness.epoch(0) != witness.epoch(1) && sorted(witness.epoch(2)) == all(0..10_000));
        (reads.load(std::sync::atomic::Ordering::SeqCst), witness.steps())
    });
    assert!((none.0, half.0, whole.0) == (30, 20, 10) && none.1 == half.1 && none.1 == whole.1);
}

#[cfg(feature = "arrow2")]
#[test]
fn arrow2_chunks_are_shared_and_not_copied() {
    use arrow2::array::{PrimitiveArray, Utf8Array};
    let (numbers, words) = (
        PrimitiveArray::from_vec(all(0..9)).sliced(2, 3),
        Utf8Array::<i64>::from([Some("a"), None, Some("c")]),
    );
    let address = numbers.values().as_ptr().addr();
    let fields = [("value", numbers.data_type()), ("word", words.data_type())]
        .map(|(name, kind)| arrow2::datatypes::Field::new(name, kind.clone(), true));
    let source = Source::arrow2(
        &fields.to_vec().into(),
        [arrow2::chunk::Chunk::new(vec![numbers.boxed(), words.boxed()])],
    )
    .unwrap();
    assert_eq!(rows_of(source.clone()).unwrap(), ["2|a", "3|null", "4|c"]);
    let same_memory =
        move |samples: &Samples| Ok(mask(samples, |_| values(samples).as_ptr().addr() == address));
    assert_eq!(collect(Pipeline::read(source).filter(same_memory), 1).unwrap().0.len(), 3);
}
