//! The flags about how files are read.

use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Deserializer, de};

use crate::Source;
use crate::data::{DateOrder, Format, Nulls};

/// How to read the data: the part of [`Flags`](crate::Flags) that goes to a [`Source`].
///
/// It also deserializes, from the flags' names with underscores.
#[doc(alias = "ReadOptions")]
#[derive(Args, Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None, next_help_heading = "Reading")]
#[command(defer(crate::cluster::resolve_flag_clashes))]
#[non_exhaustive]
pub struct Reading {
    /// The format of all files, instead of what their content and names show
    #[arg(long, value_enum)]
    #[serde(deserialize_with = "by_name")]
    pub format: Option<Format>,

    /// The rows in each TFRecord, if it holds several
    #[arg(long, value_name = "ROWS")]
    pub prebatch_size: Option<u64>,

    /// Leave out up to this many bad rows in each epoch, and count them
    #[arg(long, value_name = "N")]
    pub skip_bad_rows: Option<u64>,

    /// What nulls become: error, skip, nan or a value; in all columns, or as COLUMNS=RULE. May be repeated
    #[arg(long, value_name = "RULE", allow_hyphen_values = true)]
    pub nulls: Vec<String>,

    /// Columns to read as text, though they look like numbers
    #[arg(long, value_name = "COLUMNS")]
    pub text: Vec<String>,

    /// The encoding of text files, if it is not UTF-8 or Windows-1252 and has no byte order mark
    #[arg(long, value_name = "NAME")]
    pub encoding: Option<String>,

    /// The separator in CSV; "tab" for a tab
    #[arg(long, value_name = "CHARACTER", value_parser = separator)]
    pub separator: Option<char>,

    /// A separator of several characters, such as ::, or "blanks" for any run of spaces and tabs
    #[arg(id = "epochflow.delimiter", long = "delimiter", value_name = "TEXT", allow_hyphen_values = true)]
    pub delimiter: Option<String>,

    /// Whether quotes in CSV enclose fields, or else are letters: yes or no
    #[arg(id = "epochflow.quoting", long = "quoting", value_name = "YES|NO", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub quoting: Option<bool>,

    /// Whether a backslash escapes within quotes in CSV: yes or no
    #[arg(id = "epochflow.backslash-escapes", long = "backslash-escapes", value_name = "YES|NO", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub backslash_escapes: Option<bool>,

    /// Whether CSV has a header: yes or no
    #[arg(long, value_name = "YES|NO", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub header: Option<bool>,

    /// Names for the columns of CSV, separated by commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub column_names: Vec<String>,

    /// The lines above the table in CSV
    #[arg(long, value_name = "N")]
    pub skip_lines: Option<usize>,

    /// The decimal mark in CSV: a point or a comma
    #[arg(long, value_name = "MARK")]
    pub decimal: Option<char>,

    /// What comes first in a date such as 01/02/2024
    #[arg(long, value_enum, value_name = "ORDER")]
    #[serde(deserialize_with = "by_name")]
    pub dates: Option<DateOrder>,

    /// One more mark of a missing value in CSV. May be repeated
    #[arg(long, value_name = "MARK", allow_hyphen_values = true)]
    pub missing: Vec<String>,

    /// Each process's memory for decoded blocks and their tokens; by default 256, and 0 keeps none
    #[arg(long, value_name = "MIB")]
    pub cache_mb: Option<u64>,

    /// Each worker's threads for reading, and the least that a slow stage may take; by default 1, or 4 for an object store
    #[arg(long, value_name = "N")]
    pub readers: Option<usize>,
}

fn by_name<'de, D: Deserializer<'de>, T: ValueEnum>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::from_str(&String::deserialize(deserializer)?, true).map(Some).map_err(de::Error::custom)
}

fn separator(text: &str) -> Result<char, &'static str> {
    match text {
        "tab" | "\\t" => Ok('\t'),
        "space" => Ok(' '),
        _ => text.parse().map_err(|_| "give one character here, or several to --delimiter"),
    }
}

impl Reading {
    /// Returns `source` with the flags that are given in place of its own settings.
    pub fn apply_to(&self, mut source: Source) -> Source {
        let csv = &mut source.csv;
        csv.separator = self.separator.or(csv.separator);
        csv.delimiter = self.delimiter.clone().or(csv.delimiter.take().filter(|_| self.separator.is_none()));
        csv.quoting = self.quoting.or(csv.quoting);
        csv.backslash_escapes = self.backslash_escapes.or(csv.backslash_escapes);
        csv.header = self.header.or(csv.header);
        csv.names = Some(self.column_names.clone()).filter(|names| !names.is_empty()).or(csv.names.take());
        csv.skip_lines = self.skip_lines.or(csv.skip_lines);
        csv.decimal = self.decimal.or(csv.decimal);
        csv.dates = self.dates.or(csv.dates);
        csv.missing.extend_from_slice(&self.missing);

        source = self.format.into_iter().fold(source, Source::format);
        source = self.prebatch_size.into_iter().fold(source, Source::prebatch_size);
        source = self.readers.into_iter().fold(source, Source::readers);
        source = self.skip_bad_rows.into_iter().fold(source, Source::skip_bad_rows);
        source = self
            .cache_mb
            .into_iter()
            .fold(source, |source, mebibytes| source.cache_bytes(mebibytes.saturating_mul(1 << 20)));
        source = self.encoding.iter().fold(source, |source, label| source.encoding(label));
        source = self.text.iter().fold(source, |source, columns| source.text(columns));
        self.nulls.iter().fold(source, |source, text| {
            let (columns, rule) = text.split_once('=').unwrap_or(("*", text));
            let Ok(rule) = rule.parse::<Nulls>();
            source.nulls(columns, rule)
        })
    }
}
