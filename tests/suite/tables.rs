//! WebDataset, Delta, Avro and Zarr, on files that their own tools have written.

use std::fs;

use epochflow::data::Pixels;
use epochflow::prelude::*;

use crate::processes::Scratch;
use crate::support::*;

#[cfg(any(feature = "delta", feature = "zarr"))]
fn sorted_rows(source: impl Into<Source>) -> Vec<String> {
    let mut rows = rows_of(source).unwrap();
    rows.sort();
    rows
}

/// No start of the file, however long, may pass for fewer rows. Avro cannot tell a cut between two blocks.
fn cuts_that_pass(name: &str, step: usize) -> usize {
    let scratch = Scratch::new();
    let whole = fs::read(fixture("tables").join(name)).unwrap();
    let rows = rows_of(fixture("tables").join(name)).unwrap();
    let cuts = (1..whole.len()).step_by(step).map(|len| rows_of(scratch.write(name, &whole[..len])));
    cuts.filter(|found| found.as_ref().is_ok_and(|found| *found != rows)).count()
}

#[test]
fn a_shard_has_a_row_for_each_stem_whatever_its_images_format() {
    let shard = Source::from(fixture("tables/shard.tar"));
    let long = format!("{}v1.0/2|2|é2", "long/".repeat(30));
    assert_eq!(
        rows_of(shard.clone().columns(["__key__", "cls", "txt"])).unwrap(),
        ["v1.0/0|0|é0", "v1.0/1|1|é1", &long, "v1.0/3|3|é3"]
    );
    let images = Pipeline::read(shard.columns(["image", "label"])).decode_images("image", Pixels::grey(1, 1));
    let samples = collect(images, 2).unwrap().0;
    assert_close(
        &samples.floats("image", 1).unwrap(),
        &(samples.floats("label", 1).unwrap() * 60),
        1.0,
        "pixels",
    );
    assert_eq!(cuts_that_pass("shard.tar", 73), 0);
}

#[test]
fn a_tar_that_would_lose_or_split_rows_is_refused_and_a_large_one_has_several_blocks() {
    let scratch = Scratch::new();
    for at in 0..12 {
        scratch.write(&format!("{at:02}.cls"), format!("{at}\n"));
        scratch.write(&format!("{at:02}.bin"), vec![at as u8; 1_000_001]);
    }
    let tar = |command: &str| {
        drop(scratch.start_program_after("true", "", &format!("set -e; {command}; exec")).wait().succeeded())
    };
    tar(
        "tar czf large.tgz ??.*; tar cf apart.tar 00.cls 01.cls 00.bin; ln -s 00.cls link.cls; tar cf link.tar link.cls",
    );
    tar(
        "tar cf one.tar 00.cls; cat one.tar one.tar > joined.tar; echo cat > word.cls; tar cf word.tar word.cls",
    );
    tar("touch 00.jpg 00.png; tar cf masks.tar 00.cls 00.jpg 00.png");
    assert_says(
        rows_of(Source::from(scratch.path("masks.tar")).columns(["image"])).unwrap_err(),
        &["[\"jpg\", \"png\"]"],
    );
    let large = Source::from(scratch.path("large.tgz")).columns(["cls"]);
    assert_eq!(rows_of(large).unwrap(), (0..12).map(|at| at.to_string()).collect::<Vec<_>>());
    assert_says(scratch.tool("inspect large.tgz").succeeded().stdout, &["webdataset in gzip", "blocks: 3"]);
    for (name, why) in
        [("apart", "--sort=name"), ("link", "is a link"), ("joined", "another archive"), ("word", "\"cat")]
    {
        assert_says(rows_of(scratch.path(&format!("{name}.tar"))).unwrap_err(), &[why]);
    }
}

#[test]
#[cfg(feature = "delta")]
fn a_delta_table_has_the_rows_of_its_version_without_the_deleted_ones() {
    let at = |version: &str| Source::from(fixture(&format!("tables/delta{version}")));
    let newest =
        ["0|a b/c|null", "10|d|x", "11|d|y", "2|a b/c|null", "6|a b/c|null", "7|a b/c|null", "8|null|null"];
    assert_eq!(sorted_rows(at("")), newest);
    assert_eq!(["@v0", "@v1", "@v2"].map(|version| sorted_rows(at(version)).len()), [10, 9, 11]);
    assert_says(rows_of(at("@v9")).unwrap_err(), &["delta@v9", "version"]);
    assert_eq!(rows_of(at("-mapped")).unwrap(), ["1|{x: 1.5, tags: [a]}|2024", "2|null|2024"]);

    let scratch = Scratch::new();
    scratch.copy(&fixture("tables/delta"));
    fs::remove_dir_all(scratch.path("delta/part=d")).unwrap();
    assert_says(rows_of(scratch.path("delta")).unwrap_err(), &["version 3 needs \"part=d/", "vacuumed"]);
}

#[test]
#[cfg(feature = "delta")]
fn a_run_keeps_to_the_version_that_it_began_at_unless_it_follows_the_table() {
    for (follows, second_epoch) in
        [(false, vec![0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 11]), (true, vec![0, 2, 6, 7, 8, 10, 11])]
    {
        let scratch = Scratch::new();
        scratch.copy(&fixture("tables/delta"));
        let commit = scratch.path("delta/_delta_log/00000000000000000003.json");
        fs::rename(&commit, scratch.path("commit")).unwrap();
        let source = Source::from(scratch.path("delta")).columns(["value"]);
        let source = if follows { source.follow_files() } else { source };
        let witness = Witness::default();
        let trainer =
            || witness.train(Pipeline::read(source.clone()).batch(3)).epochs(2).out(scratch.path("run"));
        run(trainer().max_steps(2), 2).unwrap();
        fs::rename(scratch.path("commit"), commit).unwrap();
        run(trainer().resume(), 3).unwrap();
        assert_eq!(sorted(witness.epoch(0)), [0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 11]);
        assert_eq!(sorted(witness.epoch(1)), second_epoch);
    }
}

#[test]
#[cfg(feature = "avro")]
fn avro_has_fastavros_rows() {
    let row = |at: i64| {
        format!("{at}|{}|[{at}.0, 0.5]", if at % 2 == 1 { format!("n{at}") } else { "null".to_owned() })
    };
    let file = Source::from(fixture("tables/rows.avro"));
    assert_eq!(rows_of(file.clone()).unwrap(), (0..23).map(row).collect::<Vec<_>>());
    assert_eq!(rows_of(file.columns(["pair"])).unwrap()[22], "[22.0, 0.5]");
    let bytes = fs::read(fixture("tables/rows.avro")).unwrap();
    let markers = bytes.windows(16).filter(|window| *window == &bytes[bytes.len() - 16..]).count();
    assert!(markers > 4 && cuts_that_pass("rows.avro", 1) < markers);

    let first_count = 16 + bytes.windows(16).position(|window| window == &bytes[bytes.len() - 16..]).unwrap();
    for wrong in [0, 2, bytes[first_count] - 2, bytes[first_count] + 2] {
        let mut damaged = bytes.clone();
        damaged[first_count] = wrong;
        assert_says(
            rows_of(Scratch::new().write("rows.avro", damaged)).unwrap_err(),
            &["rows.avro", "cannot be read as Avro"],
        );
    }
}

#[test]
#[cfg(feature = "zarr")]
fn zarr_has_the_rows_of_xarrays_data_frame_or_else_a_row_along_the_first_dimension() {
    for version in [2, 3] {
        let river = Source::from(fixture(&format!("tables/river-{version}.zarr")));
        let expected = [
            "2003-09-15T00:00:00|5.0|7|2007|0.5",
            "2003-09-15T00:00:00|15.0|8|2012|1.5",
            "2003-09-16T00:00:00|25.0|7|2007|2.5",
            "2003-09-16T00:00:00|NaN|8|2012|null",
            "2003-09-17T00:00:00|45.0|7|2007|4.5",
            "2003-09-17T00:00:00|55.0|8|2012|5.5",
        ];
        assert_eq!(sorted_rows(river.clone()), sorted_texts(&expected));
        assert_eq!(rows_of(river.columns(["seg", "temp"])).unwrap()[2..4], ["2007|2.5", "2012|null"]);
    }
    let arrays = rows_of(fixture("tables/arrays.zarr")).unwrap();
    assert_eq!((arrays.len(), &arrays[4][..]), (5, "[[16, 17], [18, 19]]|é"));

    let scratch = Scratch::new();
    scratch.copy(&fixture("tables/river-2.zarr"));
    scratch.write("river-2.zarr/temp/0.0", "damaged");
    assert_says(rows_of(scratch.path("river-2.zarr")).unwrap_err(), &["river-2.zarr", "\"temp\""]);
    scratch.write(
        "river-2.zarr/date/.zattrs",
        r#"{"_ARRAY_DIMENSIONS": ["date"], "units": "days since 2003-09-15", "calendar": "noleap"}"#,
    );
    assert_says(rows_of(scratch.path("river-2.zarr")).unwrap_err(), &["\"date\"", "noleap"]);
    for (attributes, second) in [
        (r#""units": "hours since 1900-01-01 00:00:0.0""#, "1900-01-01T01:00:00"),
        (r#""units": "hours", "dtype": "timedelta64[ns]""#, "PT3600S"),
    ] {
        scratch.write(
            "river-2.zarr/date/.zattrs",
            format!(r#"{{"_ARRAY_DIMENSIONS": ["date"], {attributes}}}"#),
        );
        assert_eq!(rows_of(Source::from(scratch.path("river-2.zarr")).columns(["date"])).unwrap()[1], second);
    }

    fn sorted_texts(texts: &[&'static str]) -> Vec<&'static str> {
        std::collections::BTreeSet::from_iter(texts.iter().copied()).into_iter().collect()
    }
}
