//! Files to tensors: what is read, and what is refused.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::sync::{Arc, Mutex};

use epochflow::ErrorKind;
use epochflow::arrow::array::*;
use epochflow::arrow::datatypes::{Float64Type, Int16Type, Int64Type, UInt8Type};
use epochflow::prelude::*;
use epochflow::tch::Kind;
use flate2::write::GzEncoder;

use crate::support::*;

/// What `convert` makes of the source's rows, in file order.
fn read(source: impl Into<Source>, convert: fn(&Samples) -> Result<Tensor>) -> Result<Tensor> {
    let parts = Arc::new(Mutex::new(Vec::new()));
    let kept = parts.clone();
    let model = move |vars: &Vars| {
        let (weight, kept) = (vars.parameter("weight", &[], Init::Constant(0.0)), kept.clone());
        Ok(move |batch: &MicroBatch| {
            kept.lock().unwrap().push((batch.ids()[0], convert(batch)?));
            Loss::global(&weight)
        })
    };
    run(Pipeline::read(source).shuffle_buffer(0).batch(4096).train(model, Sgd::new(0.0)), 2)?;
    let mut parts = parts.lock().unwrap();
    parts.sort_by_key(|(first, _)| *first);
    Ok(Tensor::cat(&parts.iter().map(|(_, part)| part).collect::<Vec<_>>(), 0))
}

fn read_values(source: impl Into<Source>) -> Result<Vec<i64>> {
    Ok(read(source, |samples| samples.tensor("value"))?.try_into()?)
}

fn lists(rows: &[&[i16]]) -> ArrayRef {
    Arc::new(ListArray::from_iter_primitive::<Int16Type, _, _>(
        rows.iter().map(|row| Some(row.iter().copied().map(Some))),
    ))
}

#[test]
fn directories_patterns_and_repeats_give_each_file_once_in_path_order() {
    let files = counting_files(&[3, 0, 4, 2], 2);
    let path = |name: &str| files.path().join(name);
    for directory in ["zz[1]", "_temporary"] {
        fs::create_dir(path(directory)).unwrap();
    }
    fs::rename(path("003.parquet"), path("zz[1]/part")).unwrap();
    fs::copy(path("000.parquet"), path("_temporary/000.parquet")).unwrap();
    ["_SUCCESS", ".000.parquet.crc"].iter().for_each(|name| fs::write(path(name), "").unwrap());
    std::os::unix::fs::symlink(files.path(), path("zz[1]/up")).unwrap();

    assert_eq!(read_values(files.path()).unwrap(), all(0..9));
    assert_eq!(read_values(path("00*.parquet")).unwrap(), all(0..7));
    assert_eq!(
        read_values(Source::files([path("zz[1]/part"), path("00?.*"), path("./002.parquet")])).unwrap(),
        all(0..9)
    );
    fs::remove_file(path("zz[1]/up")).unwrap();
    assert_eq!(read_values(path("*")).unwrap(), all(0..9));
}

#[test]
fn bad_files_are_refused_by_name_before_any_step() {
    let whole = fs::read(counting_files(&[100], 10).path().join("000.parquet")).unwrap();
    let other = |name, values: ArrayRef| {
        let file = tempfile::NamedTempFile::new().unwrap();
        write_parquet(file.path(), &table([(name, values)]), 10);
        fs::read(file.path()).unwrap()
    };
    for (content, message) in [
        (Vec::new(), "the file is empty"),
        (whole[..whole.len() - 9].to_vec(), "cannot be read as Parquet"),
        (b"value\n1\n".to_vec(), "cannot be read as Parquet"),
        (
            other("worth", Arc::new(Int64Array::from(vec![1]))),
            "no column \"value\"; the columns are \"worth\"",
        ),
        (other("value", Arc::new(StringArray::from(vec!["1"]))), "\"value\" is Utf8, but Int64 in"),
    ] {
        let (files, witness) = (counting_files(&[5, 5, 5], 10), Witness::default());
        fs::write(files.path().join("001.parquet"), content).unwrap();
        let error = run(witness.train(Pipeline::read(files.path())), 2).unwrap_err();
        assert!(error.kind() == ErrorKind::Data && witness.steps().is_empty(), "{error}");
        assert_says(error, &["001.parquet\"", message]);
    }
}

#[test]
fn a_file_that_changes_during_the_run_is_named() {
    let files = counting_files(&[50], 10);
    let path = files.path().join("000.parquet");
    // A slow stage runs on several threads.
    let path = Mutex::new(path);
    let rewrite = move |samples: &Samples| {
        let path = path.lock().unwrap();
        write_parquet(&path.with_file_name(".new"), &numbers(0..60), 10);
        fs::rename(path.with_file_name(".new"), &*path)?;
        Ok(samples.records().clone())
    };
    let error = run(
        Witness::default()
            .train(Pipeline::read(Source::from(files.path()).cache_bytes(0)).map(rewrite))
            .epochs(100),
        1,
    )
    .unwrap_err();
    assert_says(error, &["000.parquet", "changed during the run"]);
}

#[test]
fn scalars_lists_and_fixed_lists_become_tensors_and_only_wanted_columns_are_read() {
    let files = tempfile::tempdir().unwrap();
    let pairs = (0..3).map(|row| Some([Some(f64::from(row)), Some(0.5)]));
    let columns: Vec<(_, ArrayRef)> = vec![
        ("x2", Arc::new(UInt32Array::from(vec![7, 8, 9]))),
        ("list", lists(&[&[1, 2], &[3, 4], &[5, -6]])),
        ("x10", Arc::new(BooleanArray::from(vec![true, false, true]))),
        ("fixed", Arc::new(FixedSizeListArray::from_iter_primitive::<Float64Type, _, _>(pairs, 2))),
        ("bytes", Arc::new(BinaryArray::from_iter_values([b"ab", b"cd", b"ef"]))),
        ("note", Arc::new(StringArray::from(vec!["a", "b", "c"]))),
    ];
    write_parquet(&files.path().join("a"), &table(columns.clone()), 2);
    // Another order, and no `note`.
    write_parquet(&files.path().join("b"), &table(columns.into_iter().rev().skip(1)).slice(2, 1), 2);
    let source = || Source::files([files.path()]).columns(["x*", "list,fixed", "bytes"]);

    let floats = read(source(), |samples| samples.floats("fixed,x*,list", 6)).unwrap();
    let last = [2.0, 0.5, 9.0, 1.0, 5.0, -6.0];
    assert_eq!(
        floats,
        Tensor::from_slice2(&[
            [0.0_f32, 0.5, 7.0, 1.0, 1.0, 2.0],
            [1.0, 0.5, 8.0, 0.0, 3.0, 4.0],
            last,
            last
        ])
    );
    let list = read(source(), |samples| samples.tensor("list")).unwrap();
    assert_eq!(
        (list.kind(), list),
        (Kind::Int16, Tensor::from_slice2(&[[1_i16, 2], [3, 4], [5, -6], [5, -6]]))
    );
    assert_eq!(
        read(source(), |samples| samples.tensor("bytes")).unwrap(),
        Tensor::from_slice2(&[b"ab", b"cd", b"ef", b"ef"])
    );
    assert_eq!(
        read(source(), |samples| samples.classes("x2", 10)).unwrap(),
        Tensor::from_slice(&[7_i64, 8, 9, 9])
    );
    assert_says(read(source(), |samples| samples.tensor("note")).unwrap_err(), &["no column \"note\""]);
}

#[test]
fn a_bad_value_is_named_with_its_file_row_and_column() {
    type Convert = fn(&Samples) -> Result<Tensor>;
    let (pairs, class): (Convert, Convert) =
        (|samples| samples.floats("x", 2), |samples| samples.classes("x", 3));
    let holed = ListArray::from_iter_primitive::<Int64Type, _, _>(
        [1, 1, 0, 1].map(|ok| Some([Some(1), (ok == 1).then_some(2)])),
    );
    let cases: [(ArrayRef, Convert, &str); 7] = [
        (
            Arc::new(Int8Array::from(vec![Some(0), Some(1), None, Some(1)])),
            class,
            "row 2: column \"x\" holds a null",
        ),
        (Arc::new(holed), pairs, "row 2: column \"x\" holds a null"),
        (
            lists(&[&[1, 2], &[3, 4], &[5], &[6, 7]]),
            pairs,
            "row 2: column \"x\" has a width of 1, but the model needs 2",
        ),
        (Arc::new(Int8Array::from(vec![0, 1, 2, -100])), class, "row 3: column \"x\" is -100"),
        (Arc::new(Float32Array::from(vec![0.0, 1.5, 2.0, 1.0])), class, "row 1: column \"x\" is 1.5"),
        (Arc::new(Int8Array::from(vec![0])), pairs, "worker 0: \"x\" has a width of 1"),
        (Arc::new(StringArray::from(vec!["1"])), class, "column \"x\" holds Utf8 such as \"1\", not numbers"),
    ];
    for (column, convert, message) in cases {
        let file = tempfile::NamedTempFile::new().unwrap();
        write_parquet(file.path(), &table([("x", column)]), 3);
        assert_says(read(file.path(), convert).unwrap_err(), &[message]);
    }
}

#[test]
fn a_row_group_of_many_blocks_is_read_whole_in_order_and_shuffled() {
    const ROWS: i64 = 700_001;
    let files = counting_files(&[ROWS], usize::MAX);
    assert!(read_values(files.path()).unwrap() == all(0..ROWS));
    let witness = Witness::default();
    run(witness.train(Pipeline::read(files.path()).shuffle_buffer(400_000).batch(100_000)), 2).unwrap();
    assert!(sorted(witness.epoch(0)) == all(0..ROWS));
}

fn idx(kind: u8, shape: &[u32], values: &[u8]) -> Vec<u8> {
    let header =
        [0, 0, kind, shape.len() as u8].into_iter().chain(shape.iter().flat_map(|len| len.to_be_bytes()));
    header.chain(values.iter().copied()).collect()
}

/// In several members, as `cat` of gzip files gives.
fn gzip(bytes: &[u8]) -> Vec<u8> {
    let member = |part: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(part).unwrap();
        encoder.finish().unwrap()
    };
    bytes.chunks(11).flat_map(member).collect()
}

fn write_digits(directory: &Path, images: &[u8], labels: &[u8]) {
    fs::write(directory.join("train-images-idx3-ubyte.gz"), images).unwrap();
    fs::write(directory.join("train-labels-idx1-ubyte"), labels).unwrap();
}

#[test]
fn an_idx_image_file_finds_its_labels_and_leaves_the_test_set_out() {
    let files = tempfile::tempdir().unwrap();
    let pixels: Vec<_> = [1_i16, 2, 3, 4, -5, 600].iter().flat_map(|pixel| pixel.to_be_bytes()).collect();
    write_digits(files.path(), &gzip(&idx(0x0B, &[3, 1, 2], &pixels)), &idx(0x08, &[3], &[9, 8, 7]));
    fs::write(files.path().join("t10k-images-idx3-ubyte"), idx(0x0B, &[1, 1, 2], &[0; 4])).unwrap();
    for path in ["", "train-*", "train-images-idx3-ubyte.gz"].map(|name| files.path().join(name)) {
        let found = read(path, |samples| samples.floats("image,label", 3)).unwrap();
        assert_eq!(found, Tensor::from_slice2(&[[1.0_f32, 2.0, 9.0], [3.0, 4.0, 8.0], [-5.0, 600.0, 7.0]]));
    }
}

#[test]
fn an_idx_file_that_is_cut_padded_or_mismatched_is_refused() {
    let (images, labels) = (idx(0x08, &[3, 1, 2], &[1; 6]), idx(0x08, &[3], &[1; 3]));
    let (packed, files) = (gzip(&images), tempfile::tempdir().unwrap());
    let cut = (1..images.len())
        .map(|len| images[..len].to_vec())
        .chain((1..packed.len()).map(|len| packed[..len].to_vec()));
    let huge = idx(0x0E, &[u32::MAX, 1 << 15, 1 << 15], &[]);
    for bad in
        cut.chain([[&images[..], &[0]].concat(), gzip(&[&images[..], &[0]].concat()), gzip(&huge), huge])
    {
        write_digits(files.path(), &bad, &labels);
        let error = read(files.path(), |samples| samples.tensor("image")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Data, "{error}");
        assert_says(error, &["train-images", "replace the file"]);
    }
    write_digits(files.path(), &images, &idx(0x08, &[2], &[1; 2]));
    assert_says(
        read(files.path(), |samples| samples.tensor("image")).unwrap_err(),
        &["3 images", "2 labels"],
    );
}

#[test]
fn batches_in_memory_may_differ_in_how_they_store_a_column() {
    let coded = DictionaryArray::<UInt8Type>::new(vec![1, 0].into(), Arc::new(Int64Array::from(vec![3, 2])));
    let source = Source::batches([
        numbers(-1..2).slice(1, 2),
        numbers([]),
        table([("value", Arc::new(coded) as ArrayRef)]),
    ]);
    assert_eq!(read_values(source).unwrap(), all(0..4));
}
