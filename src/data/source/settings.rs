//! How the rest of the crate checks, compares and combines a source's settings.

use std::borrow::Cow;
use std::path::PathBuf;

use encoding_rs::{Encoding, WINDOWS_1252};
use epochflow_io::listing::check_paths;
use epochflow_io::options::{CsvOptions, Format, ListOptions, ReadOptions};

use super::builder::{Location, Source};
use super::nulls::{Constraint, Nulls};
use super::shares::Shares;
use crate::error::without_secrets;
use crate::{Error, Result};

const MOST_READERS: u64 = 256;
const MOST_PREBATCHED: u64 = 1 << 24;

impl Source {
    pub(in crate::data) fn list_options(&self) -> ListOptions {
        ListOptions {
            follows: self.follows,
            held_out: self.held_out,
            reads_documents: self.document_column.is_some()
                || matches!(self.format, Some(Format::Text | Format::Lines)),
            store_options: self.store_options.0.clone(),
            as_first_release: self.as_first_release(),
            table_versions: self.pinned.iter().flat_map(|pinned| pinned.table_versions.clone()).collect(),
        }
    }

    pub(in crate::data) fn read_options(&self) -> ReadOptions {
        ReadOptions {
            columns: self.columns.clone(),
            format: self.format,
            csv: self.csv.clone(),
            encoding: self.encoding.clone(),
            assumes_windows_1252: self.assumes_windows_1252,
            text_columns: self.text.clone(),
            code_columns: self.all_code_columns(),
            verbatim_columns: self.tokenized_columns.iter().chain(&self.document_column).cloned().collect(),
            as_first_release: self.as_first_release(),
            prebatch_size: self.prebatch_size,
            skips_bad_rows: self.most_bad_rows() > 0,
            document_column: self.document_column.clone(),
        }
    }

    /// Whether a run of the first release goes on, and so must keep the rows that it began with.
    pub(in crate::data) fn as_first_release(&self) -> bool {
        self.pinned.as_ref().is_some_and(|pinned| pinned.rules == 0)
    }

    /// Held-out data may happen to have only digits in a column that has text in training.
    pub(in crate::data) fn all_code_columns(&self) -> Vec<String> {
        let trained = self.training_schema.texts.iter().filter(|_| self.held_out);
        self.code_columns
            .iter()
            .chain(&self.document_column)
            .chain(trained)
            .filter(|_| !self.as_first_release())
            .cloned()
            .collect()
    }

    /// Checks what it can without opening a file.
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(rows) = self.prebatch_size.filter(|rows| !(1..=MOST_PREBATCHED).contains(rows)) {
            return Err(Error::settings(format!(
                "--prebatch-size is {rows}; choose from 1 to {MOST_PREBATCHED}"
            )));
        }
        if let Some(threads) = self.readers.filter(|threads| !(1..=MOST_READERS).contains(threads)) {
            return Err(Error::settings(format!("--readers is {threads}; choose from 1 to {MOST_READERS}")));
        }
        match &self.location {
            Location::Files(paths) => check_paths(paths),
            _ if self.follows => Err(Error::settings("--follow-files needs files; give --train")),
            Location::Mixture(sources, shares) => {
                shares.check()?;
                let mut named = sources.iter().zip(&shares.names);
                named.try_for_each(|(source, name)| {
                    source.check_in_mixture().map_err(|error| error.within(format!("the source {name:?}")))
                })
            }
            _ => Ok(()),
        }
    }

    fn check_in_mixture(&self) -> Result<()> {
        let has_rules = self.columns.is_some()
            || !self.text.is_empty()
            || !self.constraints.is_empty()
            || self.bad_rows.is_some();
        if has_rules || self.follows || self.shares().is_some() {
            return Err(Error::settings(
                "it can set only how its files are opened; set columns and rules for rows on the Source that the whole mixture becomes",
            ));
        }
        self.check()
    }

    pub(crate) fn shares(&self) -> Option<&Shares> {
        if let Location::Mixture(_, shares) = &self.location { Some(shares) } else { None }
    }

    /// Returns the sources of a mixture, each with the settings that it is opened by, or else this source.
    pub(in crate::data) fn parts(&self) -> Vec<Cow<'_, Self>> {
        let Location::Mixture(sources, _) = &self.location else { return vec![Cow::Borrowed(self)] };
        let part = |source: &Self| Self {
            held_out: self.held_out,
            training_schema: self.training_schema.clone(),
            pinned: self.pinned.clone(),
            ..source.clone().read_like(self)
        };
        sources.iter().map(part).map(Cow::Owned).collect()
    }

    /// Lets `--encoding windows-1252` resume a run that began without it. `rules` is that run's
    /// [description](Self::describe_rules).
    ///
    /// Declared text is cut into other blocks than detected text, so the flag would change the sample order. Here it
    /// only takes the place of the detector, which refuses a few files that the first release read as Windows-1252.
    pub(crate) fn keep_blocks_of(&mut self, rules: &str) {
        let declared = self.encoding.as_ref().and_then(|label| Encoding::for_label(label.as_bytes()));
        if declared == Some(WINDOWS_1252) && !rules.contains("--encoding ") {
            self.encoding = None;
            self.assumes_windows_1252 = true;
        }
    }

    /// Describes the settings that change values without changing the manifest, so that they can be compared.
    pub(crate) fn describe_rules(&self) -> String {
        let CsvOptions { decimal, dates, missing, delimiter, quoting, backslash_escapes, .. } = &self.csv;
        let nulls = self.constraints.iter().filter_map(|(columns, constraint)| match constraint {
            Constraint::Nulls(Nulls::Fill(value)) => Some(format!("--nulls {columns}={value}")),
            Constraint::Nulls(rule) => {
                Some(format!("--nulls {columns}={}", format!("{rule:?}").to_lowercase()))
            }
            _ => None,
        });
        let others = [
            decimal.map(|mark| format!("--decimal {mark}")),
            delimiter.as_ref().map(|text| format!("--delimiter {text:?}")),
            quoting.map(|is_so| format!("--quoting {is_so}")),
            backslash_escapes.map(|is_so| format!("--backslash-escapes {is_so}")),
            dates.map(|order| format!("--dates {order:?}")),
            self.encoding.as_ref().map(|label| format!("--encoding {label}")),
            (!missing.is_empty()).then(|| format!("--missing {missing:?}")),
            (!self.text.is_empty()).then(|| format!("--text {:?}", self.text)),
        ];
        nulls
            .chain(others.into_iter().flatten())
            .reduce(|all, one| format!("{all} {one}"))
            .unwrap_or_else(|| "the default".to_owned())
    }

    /// Also reads `extra`, if only some columns are read.
    pub(crate) fn with_extra_columns(mut self, extra: &[String]) -> Self {
        if let Some(columns) = &mut self.columns {
            columns.extend_from_slice(extra);
        }
        self
    }

    /// Returns the paths as they may be logged. Rows that do not come from files have none.
    pub(crate) fn paths_without_secrets(&self) -> Vec<String> {
        match &self.location {
            Location::Files(paths) => {
                paths.iter().map(|path| without_secrets(&path.to_string_lossy())).collect()
            }
            Location::Mixture(sources, _) => sources.iter().flat_map(Self::paths_without_secrets).collect(),
            _ => Vec::new(),
        }
    }

    pub(crate) fn most_bad_rows(&self) -> u64 {
        self.bad_rows.unwrap_or(0)
    }

    /// If these are files, they take from `other` each setting that they lack.
    pub(crate) fn read_like(self, other: &Self) -> Self {
        let (Location::Files(_) | Location::Mixture(..)) = self.location else { return self };
        let other = other.clone();
        Self {
            columns: self.columns.or(other.columns),
            format: self.format.or(other.format),
            document_column: self.document_column.or(other.document_column),
            csv: if self.csv == CsvOptions::default() { other.csv } else { self.csv },
            encoding: self.encoding.or(other.encoding),
            text: if self.text.is_empty() { other.text } else { self.text },
            code_columns: [other.code_columns, self.code_columns].concat(),
            tokenized_columns: [other.tokenized_columns, self.tokenized_columns].concat(),
            prebatch_size: self.prebatch_size.or(other.prebatch_size),
            constraints: [other.constraints, self.constraints].concat(),
            bad_rows: self.bad_rows.or(other.bad_rows),
            readers: self.readers.or(other.readers),
            store_options: if self.store_options.0.is_empty() {
                other.store_options
            } else {
                self.store_options
            },
            ..self
        }
    }

    /// Reads the same columns from other files.
    pub(crate) fn with_paths(self, paths: &[PathBuf]) -> Self {
        Self { location: Location::Files(paths.to_vec()), ..self }
    }
}
