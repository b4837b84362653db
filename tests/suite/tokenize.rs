//! The `tokenize` stage against transformers.

use std::sync::Arc;

use epochflow::arrow::array::{ArrayRef, AsArray, StringArray};
use epochflow::arrow::compute::cast;
use epochflow::arrow::datatypes::{DataType, Int64Type};
use epochflow::data::{Tokenizer, TooLong};
use epochflow::prelude::*;
use serde_json::{Value, json};

use crate::processes::{Scratch, hugging_face};
use crate::support::*;

fn lists(samples: &Samples, column: &str) -> Value {
    let lists = cast(samples.column(column).unwrap(), &DataType::new_list(DataType::Int64, true)).unwrap();
    lists
        .as_list::<i32>()
        .iter()
        .map(|list| json!(list.unwrap().as_primitive::<Int64Type>().values()[..]))
        .collect()
}

/// Each of `names` is a function of `tiny_models.py`, or a model on the Hub.
pub fn check_tokenizers(names: &[&str]) {
    let scratch = Scratch::new();
    let expected = hugging_face("tokenize", &scratch.path(""), names);
    for (at, name) in names.iter().enumerate() {
        for (columns, expected) in expected[at].as_object().unwrap() {
            let mut tokenizer = Tokenizer::load(scratch.path(&format!("{at}.json"))).unwrap();
            if columns != "text" {
                tokenizer = tokenizer.max_length(12, TooLong::Truncate);
            }
            let pipeline =
                Pipeline::read(scratch.path("hard.jsonl")).tokenize(&tokenizer, columns.split(','));
            let (samples, _) = collect(pipeline, 2).unwrap();
            for (column, expected) in
                expected.as_object().unwrap().iter().filter(|(key, _)| *key != "attention_mask")
            {
                let found = lists(&samples, column);
                (0..46).for_each(|row| {
                    assert_eq!(found[row], expected[row], "{name}: {column} of {columns}, row {row}")
                });
            }
        }
    }
}

#[test]
fn texts_pairs_and_words_get_the_tokens_of_transformers() {
    check_tokenizers(&["word_pieces", "byte_pairs"]);
}

#[test]
fn a_tokenizer_gets_the_code_points_of_the_file_and_other_columns_have_composed_accents() {
    let scratch = Scratch::new();
    let words = json!({
        "version": "1.0", "added_tokens": [], "normalizer": null, "post_processor": null, "decoder": null,
        "pre_tokenizer": null,
        "model": {"type": "WordLevel", "vocab": {"?": 0, "\u{e9}": 1, "e\u{301}": 2}, "unk_token": "?"},
    });
    let tokenizer = Tokenizer::load(scratch.write("tokenizer.json", words.to_string())).unwrap();
    for file in [
        scratch.write("a.csv", "label,text\ne\u{301},e\u{301}\n"),
        scratch.write("a.jsonl", json!({"label": "e\u{301}", "text": "e\u{301}"}).to_string()),
    ] {
        let (samples, _) = collect(Pipeline::read(file).tokenize(&tokenizer, ["text"]), 1).unwrap();
        assert_eq!(lists(&samples, "input_ids"), json!([[2]]));
        assert_eq!(samples.column("label").unwrap().as_string::<i32>().value(0), "\u{e9}");
    }
}

#[test]
fn a_long_row_follows_the_stated_rule_and_bad_input_is_named() {
    let scratch = Scratch::new();
    let words = json!({
        "version": "1.0", "added_tokens": [], "normalizer": null, "post_processor": null, "decoder": null,
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2}, "unk_token": "?"},
    });
    let tokenizer = Tokenizer::load(scratch.write("tokenizer.json", words.to_string())).unwrap();
    let file = scratch.write("texts.csv", "text,number\na b,1\nb b a a,2\nc,3\n");
    let limited = |source: Source, rule| {
        collect(Pipeline::read(source).tokenize(&tokenizer.clone().max_length(3, rule), ["text"]), 1)
    };

    let (samples, report) = limited(Source::files([&file]), TooLong::Truncate).unwrap();
    assert_eq!(lists(&samples, "input_ids"), json!([[1, 2], [2, 2, 1], [0]]));
    assert_warns(&report, &["texts.csv", "has 4 tokens, and the limit is 3", "truncated"]);
    let (samples, report) = limited(Source::files([&file]), TooLong::Drop).unwrap();
    assert_eq!((samples.ids(), report.epochs[0].audit.dropped), (&[0, 2][..], 1));
    assert_warns(&report, &["left out"]);
    assert_says(
        limited(Source::files([&file]), TooLong::Error).unwrap_err(),
        &["texts.csv", "4 tokens", "truncate"],
    );
    assert_eq!(
        limited(Source::files([&file]).skip_bad_rows(1), TooLong::Error).unwrap().1.epochs[0].audit.bad,
        1
    );

    let with_null = move |samples: &Samples| {
        samples.records_with("text", Arc::new(StringArray::new_null(samples.len())) as ArrayRef)
    };
    for (pipeline, part) in [
        (Pipeline::read(&file).map(with_null).tokenize(&tokenizer, ["text"]), "holds a null"),
        (Pipeline::read(&file).tokenize(&tokenizer, ["number"]), "--text"),
        (Pipeline::read(&file).tokenize(&tokenizer, ["text"; 3]), "give one, or two"),
        (
            Pipeline::read(&file).tokenize(&tokenizer.clone().max_length(0, TooLong::Truncate), ["text"]),
            "leaves no room",
        ),
    ] {
        assert_says(collect(pipeline, 1).unwrap_err(), &[part]);
    }
    assert_says(Tokenizer::load(&file).unwrap_err(), &["texts.csv", "cannot be used as a tokenizer"]);
}
