//! The settings that decide which files are listed, and how they are read.

use std::collections::BTreeMap;

use arrow::datatypes::Schema;
use clap::ValueEnum;

use crate::columns::{NameSet, alike};

/// How paths are turned into files.
#[derive(Default)]
pub struct ListOptions {
    /// Whether the files will be listed again, and may come and go meanwhile.
    pub follows: bool,
    /// Whether to take the test set from a directory that has a training set and a test set.
    pub held_out: bool,
    /// Whether Markdown files are data.
    pub reads_documents: bool,
    /// Settings of the `object_store` crate, which override the environment's.
    pub store_options: BTreeMap<String, String>,
    /// See [`ReadOptions::as_first_release`].
    pub as_first_release: bool,
    /// The version to read of each Delta table, by the table's id. Any other is read at its newest.
    pub table_versions: BTreeMap<String, u64>,
}

/// How a file is opened. What is `None` is detected from the file.
#[derive(Default)]
pub struct ReadOptions {
    /// The names or patterns of the wanted columns. `None` stands for all.
    pub columns: Option<Vec<String>>,
    pub format: Option<Format>,
    pub csv: CsvOptions,
    /// The label of the encoding of CSV and JSON Lines.
    pub encoding: Option<String>,
    /// Whether text that declares no encoding and is not UTF-8 is read as if Windows-1252 had been detected.
    pub assumes_windows_1252: bool,
    /// The names or patterns of the columns to read as text.
    pub text_columns: Vec<String>,
    /// More such columns, which stay as they are if they hold lists.
    pub code_columns: Vec<String>,
    /// The columns whose text keeps its code points. In any other column of CSV or JSON, accents are composed.
    pub verbatim_columns: Vec<String>,
    /// Whether to find the rows that the first release found, even where it was wrong, since a run of it goes on.
    pub as_first_release: bool,
    /// The most rows in one TFRecord.
    pub prebatch_size: Option<u64>,
    pub skips_bad_rows: bool,
    /// With this, a file that is no table is a document, and has a column of this name.
    pub document_column: Option<String>,
}

impl ReadOptions {
    /// Returns the columns that are text if they hold single values.
    pub fn all_text_columns(&self) -> NameSet {
        NameSet::new(&[&self.text_columns[..], &self.code_columns].concat())
    }

    /// Says of each column whether its text keeps its code points.
    pub fn verbatim(&self, schema: &Schema) -> Vec<bool> {
        let names = NameSet::new(&self.verbatim_columns);
        schema.fields().iter().map(|field| names.contains(field.name())).collect()
    }

    /// Whether a column is asked for by its name, and not by a pattern or by default.
    pub fn names_column(&self, name: &str) -> bool {
        self.columns.iter().flatten().flat_map(|one| one.split(',')).any(|one| alike(one, name))
    }
}

/// The settings behind `epochflow::data::Csv`, whose methods describe them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CsvOptions {
    pub separator: Option<char>,
    pub delimiter: Option<String>,
    pub quoting: Option<bool>,
    pub backslash_escapes: Option<bool>,
    pub header: Option<bool>,
    pub names: Option<Vec<String>>,
    pub skip_lines: Option<usize>,
    pub decimal: Option<char>,
    pub dates: Option<DateOrder>,
    pub missing: Vec<String>,
}

/// How a file is laid out, inside any compression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
#[non_exhaustive]
pub enum Format {
    /// Apache Parquet
    Parquet,
    /// An Arrow IPC file or stream, or Feather 2
    #[value(aliases = ["ipc", "feather"])]
    Arrow,
    /// Text with any separator
    #[value(alias = "tsv")]
    Csv,
    /// A JSON object on each line, or an array of objects
    #[value(name = "jsonl", aliases = ["json", "ndjson"])]
    JsonLines,
    /// Records of tf.train.Example
    #[value(name = "tfrecord")]
    TfRecord,
    /// NumPy's npy and npz
    #[value(aliases = ["npy", "npz"])]
    Numpy,
    /// MNIST's format
    Idx,
    /// A PNG, JPEG, WebP or BMP file, as one row
    Image,
    /// Plain text, with a document for each file
    Text,
    /// Plain text, with a document for each line
    Lines,
    /// Raw tokens of 16 bits, as nanoGPT writes them, with a document for each file
    Tokens,
    /// Raw tokens of 32 bits
    Tokens32,
    /// An Avro container file
    Avro,
    /// A tar file whose members with one stem are a row
    #[value(name = "webdataset", aliases = ["tar", "tgz"])]
    WebDataset,
}

/// What comes first in a date such as 01/02/2024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum DateOrder {
    /// The first of February
    DayFirst,
    /// The second of January
    MonthFirst,
}
