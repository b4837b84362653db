//! Our own parsers on mutations of the fixtures. Runs catch a decoder's panic, and these tests do not.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use epochflow_core::fuzz::fuzz;

use super::{open, record_checksum};
use crate::Result;
use crate::limits::DECODED_BYTES;
use crate::listing::Listing;
use crate::options::{ListOptions, ReadOptions};

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)).unwrap()
}

/// Reads the first blocks of a file, and checks that they are what it has promised.
fn read(path: &Path) -> Result<()> {
    let spill = Arc::default();
    let listing = Listing::new(&[path.to_owned()], &ListOptions::default(), &spill)?;
    let document_column = path.file_stem().filter(|stem| *stem == "document").map(|_| "text".to_owned());
    let options = ReadOptions { skips_bad_rows: true, document_column, ..ReadOptions::default() };
    let file = open(&listing.groups[0], &options, &spill)?.fragment;
    let schema = file.schema();
    let columns: Vec<_> = (0..schema.fields().len()).collect();
    file.check(&columns)?;
    for (group, size) in file.row_groups(&columns).into_iter().enumerate() {
        let rows = size.block_rows().min(size.rows);
        // A manifest refuses such a block unread.
        if rows == 0 || size.bytes / size.rows.div_ceil(rows) > DECODED_BYTES {
            continue;
        }
        let decoded = file.read(&columns, group, 0..rows, &mut None)?;
        assert!(decoded.columns.len() == columns.len() && decoded.bad.keys().all(|&row| (row as u64) < rows));
        for column in decoded.columns {
            assert_eq!(column.len() as u64, rows);
            column.to_data().validate_full().unwrap();
        }
    }
    Ok(())
}

fn fuzz_file(name: &str, valid: &[u8], wrap: impl Fn(&[u8]) -> Vec<u8>) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(name);
    fuzz(name, valid, |bytes| {
        fs::write(&path, wrap(bytes)).unwrap();
        read(&path).inspect_err(|error| assert_eq!(error.exit_status(), 2, "{error}")).is_ok()
    });
}

#[test]
fn fuzz_csv() {
    for name in ["pandas.csv", "utf16.tsv"] {
        fuzz_file(name, &fixture(name), <[u8]>::to_vec);
    }
    let text =
        "Report\r\nday;price;note\r\n31.01.2024;1.234,5;\"a \"\"b\"\"\nc\"\r\n01.02.2024 10:30;-2,5e3;NA\r\n";
    fuzz_file("excel.csv", text.as_bytes(), <[u8]>::to_vec);
}

#[test]
fn fuzz_json_lines() {
    fuzz_file("pandas.jsonl", &fixture("pandas.jsonl"), <[u8]>::to_vec);
    let line = r#"{"a": [{"b": NaN, "c": ["\u00e9"]}, null], "d": {"e": [[1], []], "f": true}, "a": []}"#;
    fuzz_file("nested.jsonl", format!("{line}\n{line}\n").as_bytes(), <[u8]>::to_vec);
}

#[test]
fn fuzz_json_array() {
    let array = r#" [{"a": [1, {"b": "],\"\\"}], "c": NaN},
        {"a": [], "c": 2.5} ] "#;
    fuzz_file("array.json", array.as_bytes(), <[u8]>::to_vec);
}

#[test]
fn fuzz_documents() {
    fuzz_file("document.txt", "caf\u{e9} au lait\r\n\nthe end".as_bytes(), <[u8]>::to_vec);
    let header = [20_240_520_u32, 1, 6].map(u32::to_le_bytes).concat();
    fuzz_file("document.bin", &[header, vec![0; 1012], (0..12).collect()].concat(), <[u8]>::to_vec);
}

#[test]
fn fuzz_tfrecord() {
    let whole = fixture("examples.tfrecord");
    fuzz_file("examples.tfrecord", &whole, <[u8]>::to_vec);
    // With a wrong checksum, no mutation would reach the parser of the payload.
    let len = u64::from_le_bytes(*whole.first_chunk().unwrap()) as usize;
    fuzz_file("payload.tfrecord", &whole[12..12 + len], |payload| {
        let length = (payload.len() as u64).to_le_bytes();
        [&length[..], &record_checksum(&length), payload, &record_checksum(payload), &whole].concat()
    });
}

#[test]
fn fuzz_npy() {
    for (name, source) in
        [("records.npy", "records.npy"), ("image.npy", "shards/image_0.npy"), ("fortran.npz", "fortran.npz")]
    {
        fuzz_file(name, &fixture(source), <[u8]>::to_vec);
    }
}

#[test]
fn fuzz_idx() {
    let header = [0x803_u32, 3, 2, 2].map(u32::to_be_bytes).concat();
    fuzz_file("digits-idx3-ubyte", &[header, (0..12).collect()].concat(), <[u8]>::to_vec);
}

#[test]
fn fuzz_tar() {
    fuzz_file("shard.tar", &fixture("tables/shard.tar"), <[u8]>::to_vec);
}

#[test]
#[cfg(feature = "avro")]
fn fuzz_avro() {
    fuzz_file("rows.avro", &fixture("tables/rows.avro"), <[u8]>::to_vec);
}
