//! A column means the same in every file of a run and in every format, and its metadata is not ignored.

use std::collections::HashMap;
use std::sync::Arc;

use epochflow::arrow::array::*;
use epochflow::arrow::datatypes::{Field, Schema};
use epochflow::data::{Fit, Nulls};
use epochflow::prelude::*;

use crate::processes::{Ended, Scratch, WIDE_AND_DEEP};
use crate::support::*;

fn wide_and_deep(scratch: &Scratch, feature: &str, arguments: &str) -> Ended {
    let training = "[training]\nglobal_batch_size = 32\nnum_epochs = 3\ndeep_hidden_units = [8]";
    scratch.write("f.toml", format!("label = {{ column = \"y\" }}\n{training}\n[features]\n{feature}\n"));
    scratch.run(WIDE_AND_DEEP, 1, &format!("--features f.toml {arguments}"))
}

const NUMERIC: &str = r#"x = { kind = "numeric" }"#;

#[test]
fn codes_and_hashes_in_held_out_files_are_the_words_of_training() {
    let scratch = Scratch::new();
    let train =
        scratch.write("train.csv", "code,hash\n007,18446744073709551615\nA1,5\nB2,18446744073709551614\n");
    scratch.write("held.csv", "code,hash\n007,5\n");
    scratch.write("held.jsonl", r#"{"code": "007", "hash": 18446744073709551615}"#);
    write_parquet(
        &scratch.path("held.parquet"),
        &table([
            ("code", Arc::new(StringArray::from(vec!["007"])) as ArrayRef),
            ("hash", Arc::new(UInt64Array::from(vec![u64::MAX]))),
        ]),
        1,
    );
    let unknown_words = |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(0.0));
        Ok(move |batch: &MicroBatch| Loss::per_row(&(batch.floats("code, hash", 2)?.eq(0) + &weight * 0.0)))
    };
    let trainer = |train: &std::path::Path| {
        Pipeline::read(train).fit(Fit::new().index("code, hash")).train(unknown_words, Sgd::new(0.1))
    };
    for held_out in ["held.csv", "held.jsonl", "held.parquet"] {
        assert_eq!(
            run(trainer(&train).eval_on(scratch.path(held_out)), 1).unwrap().evaluations[0].loss,
            0.0,
            "{held_out}"
        );
    }
    let report = run(trainer(&scratch.path("held.csv")).eval_on(&train), 1).unwrap();
    assert_says(&report.warnings[0], &["\"code\" has text in the held-out data", "--text"]);
}

#[test]
fn lists_of_ids_do_not_become_one_number() {
    let scratch = Scratch::new();
    let tags = ["101,205", "205", "307,101,412", "412"];
    scratch.write(
        "d.csv",
        (0..80)
            .fold("tags,y,x\n".to_owned(), |text, at| format!("{text}\"{}\",{},0.5\n", tags[at % 4], at % 2)),
    );
    wide_and_deep(&scratch, r#"tags = { kind = "vocabulary", separators = "," }"#, "--train d.csv --out run")
        .succeeded();
    assert_says(
        String::from_utf8_lossy(&scratch.bytes("run/model.safetensors")),
        &[r#"[\"101\",\"205\",\"412\",\"307\"]"#],
    );
    assert_says(warnings_of(scratch.path("d.csv")), &["\"101,205\" in column \"tags\"", "--text"]);

    let pairs = Source::from(
        scratch.write("pairs.tsv", "id\ttags\tx\n1\t3,17\t1.5\n2\t5\t2.5\n3\t2,9\t1\n4\t1,2\t1\n"),
    );
    assert_says(rows_of(pairs.clone()).unwrap_err(), &["\"3,17\"", "list of ids", "--text"]);
    assert_eq!(rows_of(pairs.text("tags")).unwrap()[0], "1|3,17|1.5");
    assert_eq!(
        rows_of(scratch.write("prices.tsv", "id\tprice\n1\t3,17\n2\t5\n3\t2,09\n")).unwrap()[0],
        "1|3.17"
    );
}

#[test]
fn json_shards_with_other_keys_are_read_as_one_file_would_be() {
    let scratch = Scratch::new();
    let lines = [
        r#"{"id": 1, "messages": [{"role": "user", "content": "hi"}]}"#,
        r#"{"id": 2, "messages": [{"name": "add", "content": "3", "role": "tool"}], "note": "x"}"#,
        r#"{"id": 3}"#,
    ];
    lines.iter().enumerate().for_each(|(at, line)| drop(scratch.write(&format!("shards/{at}.jsonl"), line)));
    assert_eq!(
        rows_of(scratch.path("shards")).unwrap(),
        rows_of(scratch.write("one.jsonl", lines.join("\n"))).unwrap()
    );
    assert_says(warnings_of(scratch.path("shards")), &["0.jsonl\" has \"note\" in no row"]);
    assert_says(
        rows_of(Source::from(scratch.path("shards")).columns(["id", "absent"])).unwrap_err(),
        &["no column \"absent\""],
    );
    scratch.write("shards/info.json", r#"{"version": 2}"#);
    assert_says(rows_of(scratch.path("shards")).unwrap_err(), &["info.json"]);
}

#[test]
fn a_nan_follows_the_rule_for_nulls_in_every_format() {
    let scratch = Scratch::new();
    let x: ArrayRef = Arc::new(Float64Array::from(vec![0.5, f64::NAN]));
    write_parquet(&scratch.path("d.parquet"), &table([("x", x), ("y", numbers(0..2).column(0).clone())]), 9);
    scratch.write("d.csv", "x,y\n0.5,0\nNaN,1\n");
    for name in ["d.parquet", "d.csv"] {
        let with = |rule| rows_of(Source::from(scratch.path(name)).nulls("x", rule));
        assert_eq!(with(Nulls::fill(2)).unwrap(), ["0.5|0", "2.0|1"]);
        assert_eq!(with(Nulls::Skip).unwrap(), ["0.5|0"]);
        assert_says(with(Nulls::Error).unwrap_err(), &["row 1"]);
    }
    assert_says(scratch.tool("inspect d.parquet --check").succeeded().stdout, &["1 NaN"]);
    wide_and_deep(&scratch, NUMERIC, "--train d.parquet").failed(2, &["row 1", "--nulls"]);
    wide_and_deep(&scratch, NUMERIC, "--train d.parquet --nulls x=0").succeeded();
}

#[test]
fn scores_keep_their_lines_and_an_auc_of_one_class_is_explained() {
    let scratch = Scratch::new();
    scratch.write("train.csv", "x,y\n".to_owned() + &"0.5,0\n1.5,1\n".repeat(32));
    scratch.write("negatives.csv", "x,y\n0.5,0\n,0\n0.5,0\n");
    let trained = wide_and_deep(
        &scratch,
        NUMERIC,
        "--train train.csv --eval negatives.csv --nulls skip --early-stop max:auc --patience 1 --out run",
    );
    assert_says(trained.succeeded().stderr, &["\"auc\" has no value", "one class"]);
    let predicted = wide_and_deep(&scratch, NUMERIC, "--predict --eval negatives.csv --nulls skip --out run");
    assert_says(predicted.succeeded().stderr, &["the data has 3 rows"]);
    let scores = String::from_utf8(scratch.bytes("run/scores.txt")).unwrap();
    assert_eq!(scores.lines().map(|line| line == "nan").collect::<Vec<_>>(), [false, true, false]);
}

#[test]
fn extension_types_and_time_zones_are_honoured_or_refused() {
    let scratch = Scratch::new();
    let tensor = "arrow.fixed_shape_tensor";
    for (name, metadata, is_read) in [
        (tensor, r#"{"shape":[2,3],"permutation":[0,1]}"#, true),
        (tensor, r#"{"shape":[2,3],"permutation":[1,0]}"#, false),
        ("pandas.period", r#"{"freq":"M"}"#, false),
    ] {
        let column = numbers(0..2).column(0).clone();
        let marks = [("ARROW:extension:name", name), ("ARROW:extension:metadata", metadata)];
        let marks = HashMap::from(marks.map(|(key, value)| (key.to_owned(), value.to_owned())));
        let field = Field::new("x", column.data_type().clone(), true).with_metadata(marks);
        write_parquet(
            &scratch.path("d.parquet"),
            &RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![column]).unwrap(),
            9,
        );
        let chosen = rows_of(Source::from(scratch.path("d.parquet")).columns(["x"]));
        assert_eq!(chosen.map_err(|error| assert_says(error, &[name])).is_ok(), is_read);
        assert_eq!(warnings_of(scratch.path("d.parquet")).contains(name), !is_read);
    }
    for (at, zone) in ["UTC", "Europe/Berlin"].into_iter().enumerate() {
        let times: ArrayRef =
            Arc::new(TimestampMicrosecondArray::from(vec![at as i64 * 1_000_000]).with_timezone(zone));
        write_parquet(&scratch.write(&format!("times/{at}.parquet"), ""), &table([("time", times)]), 9);
    }
    assert_says(
        scratch.tool("inspect times --head 2").succeeded().stdout,
        &["1970-01-01T00:00:00Z", "1970-01-01T00:00:01Z"],
    );
}

#[test]
fn class_numbers_with_other_names_are_refused() {
    let scratch = Scratch::new();
    for (name, classes) in
        [("a", r#"["cat","dog"]"#), ("more", r#"["cat","dog","eel"]"#), ("swapped", r#"["dog","cat"]"#)]
    {
        let features =
            format!(r#"{{"info":{{"features":{{"value":{{"names":{classes},"_type":"ClassLabel"}}}}}}}}"#);
        let records = numbers(0..name.len() as i64);
        let schema = records
            .schema()
            .as_ref()
            .clone()
            .with_metadata(HashMap::from([("huggingface".to_owned(), features)]));
        write_parquet(&scratch.path(name), &records.with_schema(Arc::new(schema)).unwrap(), 9);
    }
    assert_eq!(rows_of(Source::files(["a", "more"].map(|name| scratch.path(name)))).unwrap().len(), 5);
    let refusal = ["swapped\": class 0 of column \"value\" is \"dog\", but \"cat\""];
    assert_says(rows_of(scratch.path("")).unwrap_err(), &refusal);
    assert_says(
        run(Witness::default().train(Pipeline::read(scratch.path("a"))).eval_on(scratch.path("swapped")), 1)
            .unwrap_err(),
        &refusal,
    );
}
