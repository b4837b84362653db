//! Feature columns and MAP, against values that TensorFlow computed.

use std::sync::Arc;

use epochflow::arrow::array::{
    ArrayRef, Float32Array, Float64Array, Int64Array, ListArray, ListBuilder, StringArray, StringBuilder,
};
use epochflow::arrow::datatypes::Int64Type;
use epochflow::features::{Encoded, Features};
use epochflow::metrics::MeanAveragePrecision;
use epochflow::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

fn shared() -> Value {
    serde_json::from_str(include_str!("../reference/schedules-hashes-map.json")).unwrap()
}

fn hashes() -> Value {
    serde_json::from_str(include_str!("../reference/hashes.json")).unwrap()
}

fn encode(description: &str, columns: Vec<(&str, ArrayRef)>) -> Result<Encoded> {
    let features: Features = description.parse()?;
    features.encode(&collect(features.prepare(Pipeline::read(Source::batches([table(columns)]))), 2)?.0)
}

fn ids(encoded: &Encoded, name: &str) -> Value {
    json!(encoded.ids(name).unwrap().lists().collect::<Vec<_>>())
}

fn hashed(buckets: u64, column: ArrayRef) -> Value {
    let encoded =
        encode(&format!("x = {{ kind = 'hashed', buckets = {buckets} }}"), vec![("x", column)]).unwrap();
    json!(encoded.ids("x").unwrap().lists().flatten().collect::<Vec<_>>())
}

#[test]
fn hash_buckets_are_tensorflows() {
    let known = shared()["hash_bucket_of_300000"].as_object().unwrap().clone();
    assert_eq!(
        hashed(300_000, Arc::new(StringArray::from_iter_values(known.keys()))),
        json!(known.values().collect::<Vec<_>>())
    );
    let text = |length: u32| {
        (0..length).map(|at| char::from((33 + (at * at + 7 * length) % 90) as u8)).collect::<String>()
    };
    assert_eq!(
        hashed(4_000_000_007, Arc::new(StringArray::from_iter_values((0..140).map(text)))),
        hashes()["text_buckets"]
    );
    let numbers = [
        Some(0),
        Some(-1),
        Some(7),
        None,
        Some(-2),
        Some(12345),
        Some(1 << 40),
        Some(i64::MIN),
        Some(i64::MAX),
    ];
    assert_eq!(
        hashed(4_000_000_007, Arc::new(Int64Array::from(numbers.to_vec()))),
        hashes()["number_buckets"]
    );
    assert_eq!(
        hashed(300_000, Arc::new(Float64Array::from(vec![Some(12345.0), None]))),
        json!([known["12345"]])
    );
}

#[test]
fn buckets_and_crosses_are_tensorflows_from_lists_and_from_text() {
    let mut words = ListBuilder::new(StringBuilder::new());
    [&["a", "b"][..], &["São Paulo"], &[], &["c"]]
        .iter()
        .for_each(|list| words.append_value(list.iter().map(Some)));
    let words: ArrayRef = Arc::new(words.finish());
    let lists =
        [vec![1, 2, 3], vec![1 << 40, -1], vec![5], vec![0]].map(|list| Some(list.into_iter().map(Some)));
    let texts = ["[1, 2, 3]", "1099511627776 -1", "5", "0"];
    for column in [
        Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists)) as ArrayRef,
        Arc::new(StringArray::from(texts.to_vec())),
    ] {
        let description = "range = { kind = 'bucketized', column = 'age', boundaries = [18, 30, 65] }
            id = { kind = 'hashed', buckets = 9, separators = ' ,[]' }
            cross = { kind = 'crossed', keys = ['word', 'id', 'range'], buckets = 4000000007 }";
        let ages = Arc::new(Float32Array::from(vec![17.0, 30.0, 64.9, 65.0]));
        let encoded =
            encode(description, vec![("word", words.clone()), ("id", column), ("age", ages)]).unwrap();
        assert_eq!(
            json!(encoded.ids("range").unwrap().lists().flatten().collect::<Vec<_>>()),
            hashes()["age_buckets"]
        );
        assert_eq!(ids(&encoded, "cross"), hashes()["cross"]);
    }
}

#[test]
fn scales_and_vocabularies_are_learnt_and_leave_the_column_for_others() {
    let description = "x = { kind = 'numeric', log2 = 1, scale = 'rescale' }
        same = { kind = 'identity', column = 'x', buckets = 16 }
        learnt = { kind = 'vocabulary', column = 'word', least_count = 2 }
        listed = { kind = 'vocabulary', column = 'word', words = ['c', 'b'] }";
    let words = Arc::new(StringArray::from(vec![Some("b"), Some("a"), None, Some("b")]));
    let encoded =
        encode(description, vec![("x", Arc::new(Int64Array::from(vec![0, 1, 3, 15]))), ("word", words)])
            .unwrap();
    assert_close(
        encoded.numbers("x").unwrap(),
        &Tensor::from_slice(&[0_f32, 0.25, 0.5, 1.0]).view([4, 1]),
        1e-6,
        "x",
    );
    assert_eq!(ids(&encoded, "same"), json!([[0], [1], [3], [15]]));
    assert_eq!(
        [ids(&encoded, "learnt"), ids(&encoded, "listed")],
        [json!([[1], [0], [], [1]]), json!([[2], [0], [], [2]])]
    );
}

#[test]
fn ids_do_not_depend_on_the_stored_type_and_fractions_are_no_ids() {
    let description = "cross = { kind = 'crossed', keys = ['x', 'x'], buckets = 999983 }
        listed = { kind = 'vocabulary', column = 'x', words = ['True', 0] }";
    let columns: [ArrayRef; 4] = [
        Arc::new(Int64Array::from(vec![1, 0])),
        Arc::new(StringArray::from(vec!["1", "0"])),
        Arc::new(Float32Array::from(vec![1.0, 0.0])),
        Arc::new(epochflow::arrow::array::BooleanArray::from(vec![true, false])),
    ];
    let all = columns.map(|column| encode(description, vec![("x", column)]).unwrap());
    assert!(
        all.iter()
            .all(|one| ids(one, "cross") == ids(&all[0], "cross") && ids(one, "listed") == json!([[1], [2]]))
    );
    let error = encode(description, vec![("x", Arc::new(Float32Array::from(vec![1.0, 0.25])))]).unwrap_err();
    assert_says(error, &["sample 1", "is 0.25, which is no id"]);
}

#[test]
fn a_wrong_description_or_value_is_named() {
    for (description, parts) in [
        ("x = { kind = 'hashed' }", ["\"x\"", "needs `buckets`"]),
        ("x = { kind = 'hashed', bucket = 3 }", ["unknown field `bucket`", "`buckets`"]),
        ("x = { kind = 'numeric', embedding = 3 }", ["\"x\"", "no use for `embedding`"]),
        ("x = { kind = 'bucketized', boundaries = [2, 1] }", ["\"x\"", "that rise"]),
        ("'x.y' = { kind = 'numeric' }", ["\"x.y\"", "no dot"]),
        (
            "x = { kind = 'numeric' }\ny = { kind = 'crossed', keys = ['x', 'x'], buckets = 5 }",
            ["\"y\"", "cannot cross \"x\""],
        ),
        ("x = { kind = 'identity', buckets = 3 }", ["sample 1", "is \"-5\""]),
        ("x = { kind = 'numeric', log2 = 1, scale = 'rescale' }", ["row 1", "is -5"]),
    ] {
        assert_says(
            encode(description, vec![("x", Arc::new(Int64Array::from(vec![0, -5])))]).unwrap_err(),
            &parts,
        );
    }
}

/// The rows go place by place, so no group lies in one batch or one file.
fn mean_average_precision(
    places: usize,
    scores: &Value,
    is_relevant: impl Fn(usize, usize) -> bool,
) -> Vec<f64> {
    let scores: Vec<Vec<f32>> = serde_json::from_value(scores.clone()).unwrap();
    let directory = tempfile::tempdir().unwrap();
    for place in 0..scores[0].len() {
        let groups = || 0..scores.len();
        let columns: [(_, ArrayRef); 3] = [
            ("group", Arc::new(Int64Array::from_iter_values(groups().map(|group| (1 << 60) + group as i64)))),
            ("score", Arc::new(Float32Array::from_iter_values(groups().map(|group| scores[group][place])))),
            (
                "label",
                Arc::new(Int64Array::from_iter_values(
                    groups().map(|group| is_relevant(group, place).into()),
                )),
            ),
        ];
        write_parquet(&directory.path().join(format!("{place:02}.parquet")), &table(columns), 4);
    }
    let model = move |vars: &Vars| {
        let weight = vars.parameter("weight", &[], Init::Constant(0.0));
        let map = vars.metric("map", MeanAveragePrecision::new(places));
        Ok(move |batch: &MicroBatch| {
            map.update_by(&batch.tensor("score")?, &batch.tensor("label")?, "group", batch)?;
            Loss::global(&weight)
        })
    };
    let trainer = || {
        Pipeline::read(directory.path()).train(model, Sgd::new(0.0)).max_steps(0).eval_on(directory.path())
    };
    let reports = [run(trainer(), 1), run(trainer().eval_batch_size(7), 3)].into_iter().chain(run_over_tcp(
        2,
        2,
        |_| trainer().eval_batch_size(5),
    ));
    reports.map(|report| report.unwrap().evaluations[0].metric("map").unwrap()).collect()
}

#[test]
fn map_is_tensorflows_wherever_a_groups_rows_lie() {
    let one = &shared()["map_at_12"];
    let several = &hashes()["map_at_4"];
    let found = mean_average_precision(12, &one["scores"], |group, place| one["clicked"][group] == place);
    assert!(found.iter().all(|value| (value - one["value"].as_f64().unwrap()).abs() < 1e-12), "{found:?}");
    let is_relevant =
        |group: usize, place: usize| several["relevant"][group].as_array().unwrap().contains(&json!(place));
    let found = mean_average_precision(4, &several["scores"], is_relevant);
    assert!(
        found.iter().all(|value| (value - several["value"].as_f64().unwrap()).abs() < 1e-12),
        "{found:?}"
    );
}
