//! Which files of a folder are read: its own records, names, copies and held-out files.

use std::fs;
use std::io::Write;

use epochflow::prelude::*;
use twox_hash::XxHash3_64;

use crate::processes::Scratch;
use crate::support::*;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

fn write_photos(scratch: &Scratch, names: &[&str]) {
    let jpeg = fs::read(fixture("colours.jpg")).unwrap();
    names.iter().for_each(|name| drop(scratch.write(name, &jpeg)));
}

#[test]
fn a_saved_data_set_has_only_the_files_of_its_state() {
    let scratch = Scratch::new();
    scratch.copy(&fixture("tables/saved"));
    for path in ["saved/train", "saved/train/*.arrow", "saved/tr*"] {
        assert_eq!(rows_of(scratch.path(path)).unwrap(), ["0", "1", "2", "3", "4"], "{path}");
        assert_says(
            warnings_of(scratch.path(path)),
            &["state.json\" does not list 1 file", "cache-", "left out"],
        );
    }
    // A shell has expanded the pattern.
    let named =
        glob::glob(scratch.path("saved/train/*.arrow").to_str().unwrap()).unwrap().map(Result::unwrap);
    assert_says(warnings_of(Source::files(named).columns(["value"])), &["may repeat rows"]);
    assert_says(rows_of(scratch.path("saved")).unwrap_err(), &["[\"train\", \"test\"]", "saved/train"]);
    scratch.write("saved/test/state.json", "{\"_data_files\": [");
    assert_says(rows_of(scratch.path("saved/test/*.arrow")).unwrap_err(), &["state.json"]);
    fs::remove_file(scratch.path("saved/train/data-00001-of-00002.arrow")).unwrap();
    assert_says(
        rows_of(scratch.path("saved/train")).unwrap_err(),
        &["data-00001-of-00002.arrow\", which is not there"],
    );
}

#[test]
fn only_committed_files_of_spark_and_databricks_are_read() {
    let scratch = Scratch::new();
    scratch.copy(&fixture("tables/stream"));
    write_parquet(&scratch.path("stream/part-00000-retried.parquet"), &numbers([1]), 1);
    for path in ["stream", "stream/*.parquet"] {
        assert_eq!(sorted(values(&Source::from(scratch.path(path)).load().unwrap()).to_vec()), [0, 1, 2]);
    }

    let name =
        |transaction: i64, attempt: i64| format!("part-00000-tid-{transaction}-abc-{attempt}-c000.csv");
    for (transaction, attempt) in [(1, 0), (2, 0), (2, 1), (3, 0), (4, 0)] {
        scratch.write(
            &format!("table/k=1/{}", name(transaction, attempt)),
            format!("value\n{transaction}{attempt}\n"),
        );
    }
    (1..4).for_each(|transaction| drop(scratch.write(&format!("table/k=1/_started_{transaction}"), "")));
    scratch.write("table/k=1/_committed_1", format!(r#"{{"added":[{:?}],"removed":[]}}"#, name(1, 0)));
    scratch.write(
        "table/k=1/_committed_2",
        format!(r#"{{"added":[{:?}],"removed":[{:?}]}}"#, name(2, 1), name(1, 0)),
    );
    for path in ["table", "table/*/*.csv"] {
        assert_eq!(rows_of(scratch.path(path)).unwrap(), ["21|1", "40|1"], "{path}");
    }
    scratch.write("table/k=1/_committed_3", "{\"added\":[");
    assert_says(rows_of(scratch.path("table")).unwrap_err(), &["_committed_3"]);
}

#[test]
fn a_held_out_file_among_the_training_files_gets_a_warning() {
    let scratch = Scratch::new();
    write_parquet(&scratch.write("data/train-00000-of-00001.parquet", ""), &numbers(0..80), 80);
    write_parquet(&scratch.path("data/test-00000-of-00001.parquet"), &numbers(80..100), 80);
    fs::copy(scratch.path("data/train-00000-of-00001.parquet"), scratch.path("copy.parquet")).unwrap();
    let warnings = |train: &str, held_out: &str| {
        let trainer =
            Witness::default().train(Pipeline::read(scratch.path(train))).eval_on(scratch.path(held_out));
        run(trainer, 1).unwrap().warnings.join("\n")
    };
    assert_says(warnings("data", "data/test*"), &["looks like the test set", "1 file of the held-out data"]);
    assert_says(warnings("data/train*", "copy.parquet"), &["1 file of the held-out data"]);
    assert_eq!(warnings("data/train*", "data/test*"), "");
}

#[test]
fn a_table_in_two_copies_is_read_once_or_gets_a_warning() {
    let scratch = Scratch::new();
    let text = b"value\n0\n1\n";
    let header = |shape: &[u32]| {
        [2048 + shape.len() as u32]
            .iter()
            .chain(shape)
            .flat_map(|word| word.to_be_bytes())
            .collect::<Vec<_>>()
    };
    let mut files = vec![("csv/d.csv".to_owned(), text.to_vec())];
    for (set, rows) in [("train", 3), ("t10k", 1)] {
        files.push((
            format!("raw/{set}-images-idx3-ubyte"),
            [header(&[rows, 1, 1]), vec![9; rows as usize]].concat(),
        ));
        files.push((
            format!("raw/{set}-labels-idx1-ubyte"),
            [header(&[rows]), vec![1; rows as usize]].concat(),
        ));
    }
    for (name, bytes) in files {
        scratch.write(&format!("{name}.gz"), gzip(&bytes));
        scratch.write(&name, bytes);
    }
    assert_eq!(rows_of(scratch.path("csv")).unwrap(), ["0", "1"]);
    assert_eq!(rows_of(scratch.path("raw")).unwrap(), ["[9]|1"; 3]);
    assert_says(warnings_of(scratch.path("csv")), &["only the unpacked copy", "d.csv.gz"]);

    scratch.write("twice/d.csv", text);
    scratch.write("twice/d (1).csv", text);
    scratch.write("formats/d.csv", text);
    write_parquet(&scratch.path("formats/d.parquet"), &numbers(0..2), 9);
    for folder in ["twice", "formats"] {
        assert_says(warnings_of(scratch.path(folder)), &["d.csv", "look like copies"]);
    }
}

#[test]
fn an_underscore_hides_no_image_and_other_data_only_with_a_warning() {
    let scratch = Scratch::new();
    write_photos(&scratch, &["photos/ant/DSC_1.JPG", "photos/ant/_DSC2.JPG", "photos/_background_/3.JPG"]);
    write_photos(
        &scratch,
        &["photos/ant/._DSC_1.JPG", "photos/_temporary/4.JPG", "photos/.trash/5.JPG", "photos/ant/Icon\r"],
    );
    for path in ["photos", "photos/*/*.JPG"] {
        let source = Source::from(scratch.path(path)).columns(["label", "class"]);
        assert_eq!(rows_of(source.clone()).unwrap(), ["0|_background_", "1|ant", "1|ant"]);
        assert_eq!(warnings_of(source), "");
    }
    ["t/a.csv", "t/_old/b.csv", "t/_c.csv", "t/_SUCCESS", "[v2] set/a.csv"]
        .iter()
        .for_each(|name| drop(scratch.write(name, "x\n1\n")));
    assert_says(warnings_of(scratch.path("t")), &["leave out 2 files", "_c.csv"]);
    ["sets/train_test/train0.csv", "sets/train_test/test0.csv"]
        .iter()
        .for_each(|name| drop(scratch.write(name, "x\n1\n")));
    assert_says(warnings_of(scratch.path("sets")), &["test0.csv\" looks like the test set"]);
    scratch.write("photos/labels.csv", "x\n1\n");
    assert_says(warnings_of(scratch.path("photos")), &["only the images are read", "labels.csv"]);
    assert_eq!(rows_of(scratch.path("[v2] set/*.csv")).unwrap(), ["1"]);
}

/// The first release wrote no `reading` into its checkpoints.
fn make_released(scratch: &Scratch, step: u64) {
    let folder = fs::read_dir(scratch.path("run/checkpoints")).unwrap().map(|entry| entry.unwrap().path());
    let folder = folder.into_iter().find(|path| path.to_str().unwrap().ends_with(&step.to_string())).unwrap();
    let index = fs::read_to_string(folder.join("index.json")).unwrap();
    let released = index.replace("\"reading\"", "\"unknown\"");
    let [before, after] =
        [&index, &released].map(|text| format!("{:016x}", XxHash3_64::oneshot(text.as_bytes())));
    let checksums = fs::read_to_string(folder.join("checksums.json")).unwrap();
    assert!(released != index && checksums.contains(&before));
    fs::write(folder.join("checksums.json"), checksums.replace(&before, &after)).unwrap();
    fs::write(folder.join("index.json"), released).unwrap();
}

#[test]
fn a_released_run_goes_on_with_the_rows_that_it_began_with() {
    let scratch = Scratch::new();
    write_photos(&scratch, &["photos/0/a.jpg", "photos/1/b.jpg", "photos/2/c.jpg"]);
    let witness = Witness::default();
    let trainer = || {
        let labels = Pipeline::read(scratch.path("photos"))
            .map(|samples| Ok(table([("value", samples.column("label")?.clone())])));
        witness.train(labels.batch(1)).epochs(2).out(scratch.path("run")).resume()
    };
    run(trainer().max_steps(1), 1).unwrap();
    write_photos(&scratch, &["photos/0/_DSC.jpg"]);
    assert_says(run(trainer(), 1).unwrap_err(), &["_DSC.jpg"]);
    make_released(&scratch, 1);
    assert_warns(&run(trainer().max_steps(4), 2).unwrap(), &["leave out 1 file", "_DSC.jpg"]);
    run(trainer(), 1).unwrap();
    assert_eq!([0, 1].map(|epoch| sorted(witness.epoch(epoch))), [[0, 1, 2]; 2]);
}

#[test]
fn a_split_is_not_evaluated_on_files_whose_ids_have_moved() {
    let scratch = Scratch::new();
    let rows = |first: u32| {
        (first..first + 40).fold("x,y\n".to_owned(), |text, at| format!("{text}{at},{}\n", at % 2))
    };
    scratch.write("data/b.csv", rows(0));
    scratch.write("f.toml", "label = { column = \"y\" }\n[training]\nnum_epochs = 1\ndeep_hidden_units = [2]\n[features]\nx = { kind = \"numeric\" }\n");
    let start = |more: &str| {
        scratch.run(
            crate::processes::WIDE_AND_DEEP,
            1,
            &format!("--features f.toml --train data --validation-split 0.5 --out run {more}"),
        )
    };
    start("").succeeded();
    start("--evaluate").succeeded();
    scratch.write("data/a.csv", rows(40));
    start("--evaluate").failed(2, &["b.csv", "other ids"]);
}
