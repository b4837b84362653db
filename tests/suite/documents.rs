//! Plain text, token files and JSON arrays, and the cache of their tokens.

use std::io::Write;
use std::sync::Arc;

use epochflow::arrow::array::{ArrayRef, AsArray, StringArray};
use epochflow::data::{Format, Packing, Tokenizer};
use epochflow::prelude::*;
use serde_json::json;

use crate::packing::Seen;
use crate::processes::Scratch;
use crate::support::*;

fn texts(source: Source) -> Vec<String> {
    let samples = source.load().unwrap();
    samples.column("text").unwrap().as_string::<i32>().iter().map(|text| text.unwrap().to_owned()).collect()
}

/// The targets of one pass in file order.
fn targets(pipeline: Pipeline, column: &str) -> Vec<i64> {
    let packed = collect(pipeline.pack(Packing::new(column, 1000, 0)), 3).unwrap().0.packed().unwrap();
    packed.labels.masked_select(&packed.loss_mask).try_into().unwrap()
}

/// Writes a tokenizer whose words are `w1` to `w99`, each with its number.
pub fn word_tokenizer(scratch: &Scratch) -> Tokenizer {
    let words = (1..100).map(|id| (format!("w{id}"), json!(id))).chain([("</s>".to_owned(), json!(0))]);
    let model =
        json!({"type": "WordLevel", "vocab": words.collect::<serde_json::Map<_, _>>(), "unk_token": "w99"});
    let file = json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model});
    Tokenizer::load(scratch.write("tokenizer.json", file.to_string())).unwrap()
}

#[test]
fn a_folder_of_documents_is_read_whatever_they_begin_with() {
    let scratch = Scratch::new();
    let files = [
        ("a.txt", "x,y\n1,2\n"),
        ("b.txt", "PARENTS {"),
        ("c.md", "# Café\r\n"),
        ("d.txt", ""),
        ("e.py", "print(1)"),
        ("f", ""),
    ];
    for (name, text) in files {
        scratch.write(&format!("corpus/{name}"), text);
    }
    scratch.write("corpus/README.md", "not data");
    scratch.write("corpus/g.jsonl", r#"{"id": 1, "text": "a row"}"#);
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all("\u{feff}zipped".as_bytes()).unwrap();
    scratch.write("corpus/h.txt.gz", zipped.finish().unwrap());
    let expected: Vec<_> = files.iter().map(|(_, text)| *text).chain(["a row", "zipped"]).collect();
    assert_eq!(texts(Source::from(scratch.path("corpus")).documents("text")), expected);
    assert_eq!(rows_of(scratch.path("corpus/a.txt")).unwrap(), ["1|2"]);

    let lines = scratch.write("lines.csv", "one\r\n\n two \rthree");
    assert_eq!(texts(Source::from(lines).format(Format::Lines)), ["one", "", " two ", "three"]);
    let damaged = scratch.write("damaged.txt", ["é é é\n".repeat(30).as_bytes(), b"a\xff\n"].concat());
    let damaged = Source::from(damaged).format(Format::Lines).encoding("utf-8");
    assert_says(damaged.load().unwrap_err(), &["damaged.txt", "row 30: line 31 is not UTF-8"]);
    assert_eq!(texts(damaged.skip_bad_rows(1)).len(), 30);
}

#[test]
fn a_large_file_is_one_document_with_the_tokens_of_the_whole() {
    let scratch = Scratch::new();
    let words: Vec<_> = (0..1_200_000).map(|at| 1 + at * 7 % 98).collect();
    let text: String = words.iter().map(|word| format!("w{word} ")).collect();
    let unspaced = "雨".repeat(1 << 20);
    let read = |name: &str, text: &str| Source::from(scratch.write(name, text)).documents("text");
    for text in [&text, &unspaced] {
        assert!(texts(read("large.txt", text)).len() > 1);
        let bytes: Vec<_> = text.bytes().map(i64::from).chain([0]).collect();
        assert!(targets(Pipeline::read(read("large.txt", text)), "text") == bytes);
    }
    let tokenized = Pipeline::read(read("large.txt", &text)).tokenize(&word_tokenizer(&scratch), ["text"]);
    assert!(targets(tokenized, "input_ids") == [words, vec![0]].concat());
}

#[test]
fn token_files_are_read_whatever_they_begin_with() {
    let scratch = Scratch::new();
    // The first token has gzip's magic bytes.
    let tokens: Vec<u16> = (0..700_000_u32).map(|at| (0x8b1f + at * 31) as u16).collect();
    let expected: Vec<_> = tokens.iter().map(|&token| i64::from(token)).chain([0]).collect();
    let narrow: Vec<_> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
    let wide: Vec<_> = tokens.iter().flat_map(|&token| u32::from(token).to_le_bytes()).collect();
    let header = |magic: u32| [&[magic, 1, 700_000].map(u32::to_le_bytes).concat()[..], &[0; 1012]].concat();
    let read = |bytes: &[u8]| Source::from(scratch.write("train.bin", bytes)).documents("ids");
    for bytes in [
        narrow.clone(),
        [header(20_240_520), narrow.clone()].concat(),
        [header(20_240_801), wide.clone()].concat(),
    ] {
        assert!(targets(Pipeline::read(read(&bytes)), "ids") == expected);
    }
    assert!(targets(Pipeline::read(read(&wide).format(Format::Tokens32)), "ids") == expected);
    assert_says(warnings_of(read(&wide)), &["train.bin", "--format tokens32"]);
    assert_eq!(warnings_of(read(&narrow)), "");
    assert_says(read(&narrow[..7]).load().unwrap_err(), &["train.bin", "no whole number of 16-bit tokens"]);
    assert_says(
        read(&[&header(20_240_520), &narrow[..8]].concat()).load().unwrap_err(),
        &["counts 700000 tokens"],
    );
}

#[test]
fn a_json_array_has_the_rows_of_its_lines() {
    let scratch = Scratch::new();
    let rows: Vec<_> =
        (0..30_000).map(|at| json!({"text": format!("],\"{{\\ {at}"), "nested": [{"a": [at, 2]}]})).collect();
    let lines = scratch.write("rows.jsonl", rows.iter().map(|row| format!("{row}\n")).collect::<String>());
    let expected = Source::from(lines).load().unwrap();
    for text in [format!("{}", json!(rows)), format!("\n {:#}\n", json!(rows))] {
        assert!(
            Source::from(scratch.write("rows.json", text)).load().unwrap().records() == expected.records()
        );
    }
    let bad = scratch.write("bad.json", "[{\"a\": 1},\n 7,\n {\"a\": 3}]");
    assert_says(Source::from(&bad).load().unwrap_err(), &["row 1: line 2 is not a JSON object"]);
    assert_eq!(rows_of(Source::from(bad).skip_bad_rows(1)).unwrap(), ["1", "3"]);
}

#[test]
fn cached_tokens_are_those_of_each_epochs_own_texts() {
    let scratch = Scratch::new();
    let tokenizer = word_tokenizer(&scratch);
    let pipeline = Pipeline::read(Source::batches([numbers(1..4)])).map(|samples| {
        let shift = 10 * (samples.epoch() as i64 % 2);
        let texts =
            StringArray::from_iter_values(values(samples).iter().map(|value| format!("w{}", value + shift)));
        samples.records_with("text", Arc::new(texts) as ArrayRef)
    });
    let seen = Seen::default();
    run(
        seen.train(pipeline.tokenize(&tokenizer, ["text"]).pack(Packing::new("input_ids", 9, 0))).epochs(4),
        1,
    )
    .unwrap();
    for (epoch, shift) in (0..).zip([0, 10, 0, 10]) {
        let labels: Vec<_> = seen.epoch(epoch).concat().into_iter().map(|(_, label)| label).collect();
        assert_eq!(labels, [1 + shift, 0, 2 + shift, 0, 3 + shift, 0]);
    }
    assert_eq!((tokenizer.encode("w5 what").unwrap(), tokenizer.vocab_size()), (vec![5, 99], 100));
}
