//! What to read, and how, as the user says it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::cache::Budget;
use super::rules::Demand;
use super::{Csv, Format, Nulls, Table};
use crate::{Error, Result};

const CACHE_BYTES: u64 = 256 << 20;
const MOST_READERS: u64 = 256;
const MOST_PREBATCHED: u64 = 1 << 24;

/// Files, Arrow batches or tables of your own to train on, and how to read them.
///
/// Nothing is opened until the run starts. A path or a string converts to a source. Wherever columns
/// are named, that is a name, a pattern such as `pixel*`, or several of those separated by commas.
///
/// ```
/// use epochflow::{Source, data::Nulls};
///
/// let clicks = Source::files(["s3://logs/2025", "extra/*.csv.gz"])
///     .columns(["age", "city", "label"])
///     .nulls("age", Nulls::fill(0))
///     .skip_bad_rows(100);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Source {
    pub(super) location: Location,
    pub(super) columns: Option<Vec<String>>,
    pub(super) format: Option<Format>,
    pub(crate) csv: Csv,
    pub(super) encoding: Option<String>,
    pub(super) text: Vec<String>,
    pub(super) prebatch_size: Option<u64>,
    pub(super) demands: Vec<(String, Demand)>,
    pub(super) bad_rows: Option<u64>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) follows: bool,
    pub(crate) readers: Option<u64>,
    pub(super) store_options: Secrets,
    /// In a directory with a training set and a test set, this takes the test set.
    pub(crate) held_out: bool,
    /// The files may lack named columns, since a prediction needs no labels.
    pub(crate) may_lack_columns: bool,
    pub(crate) lineage: Lineage,
}

/// What the training data has fixed for all that is read after it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// The image folders in the order of their labels.
    pub(crate) classes: Option<Vec<String>>,
    /// The order of the columns.
    pub(crate) columns: Vec<String>,
}

#[derive(Clone, Debug)]
pub(super) enum Location {
    Files(Vec<PathBuf>),
    Memory(Vec<RecordBatch>),
    Tables(Tables),
}

#[derive(Clone)]
pub(super) struct Tables(pub(super) Vec<Arc<dyn Table>>);

#[derive(Clone, Default)]
pub(super) struct Secrets(pub(super) BTreeMap<String, String>);

impl fmt::Debug for Tables {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.0.iter().map(|table| table.name())).finish()
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.0.keys()).finish()
    }
}

impl Source {
    /// Files, directories, glob patterns or URLs, in any [`Format`] and any mix of them.
    ///
    /// Files are sorted by path, and one that is named twice is read once. Every process of a
    /// cluster must see the same files, though not at the same mount point.
    pub fn files(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        Self::at(Location::Files(paths.into_iter().map(|path| path.as_ref().to_owned()).collect()))
    }

    /// Arrow batches in memory. Every process of a cluster must hold the same ones.
    pub fn batches(batches: impl IntoIterator<Item = RecordBatch>) -> Self {
        Self::at(Location::Memory(batches.into_iter().collect()))
    }

    /// Chunks of the arrow2 crate, whose buffers are shared and not copied.
    #[cfg(feature = "arrow2")]
    pub fn arrow2(
        schema: &arrow2::datatypes::Schema,
        chunks: impl IntoIterator<Item = arrow2::chunk::Chunk<Box<dyn arrow2::array::Array>>>,
    ) -> Result<Self> {
        let batches = chunks.into_iter().enumerate().map(|(at, chunk)| {
            if !chunk
                .arrays()
                .iter()
                .map(|array| array.data_type())
                .eq(schema.fields.iter().map(|field| field.data_type()))
            {
                return Err(Error::data(format!(
                    "chunk {at} has other columns than the schema; give the chunks' own"
                )));
            }
            let columns = schema.fields.iter().zip(chunk.into_arrays());
            let columns =
                columns.map(|(field, array)| Ok((&field.name, crate::device::from_arrow2(array)?, true)));
            Ok(RecordBatch::try_from_iter_with_nullable(columns.collect::<Result<Vec<_>>>()?)?)
        });
        batches.collect::<Result<Vec<_>>>().map(Self::batches)
    }

    /// Tables of your own, one after another.
    pub fn tables(tables: impl IntoIterator<Item = impl Table>) -> Self {
        Self::at(Location::Tables(Tables(tables.into_iter().map(|table| Arc::new(table) as _).collect())))
    }

    fn at(location: Location) -> Self {
        Self {
            location,
            columns: None,
            format: None,
            csv: Csv::default(),
            encoding: None,
            text: Vec::new(),
            prebatch_size: None,
            demands: Vec::new(),
            bad_rows: None,
            budget: Budget::new(CACHE_BYTES),
            follows: false,
            readers: None,
            store_options: Secrets::default(),
            held_out: false,
            may_lack_columns: false,
            lineage: Lineage::default(),
        }
    }

    /// Reads only these columns instead of all of the first file's.
    pub fn columns(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: Some(columns.into_iter().map(Into::into).collect()), ..self }
    }

    /// The format of all files, instead of what each one's content and name show.
    pub fn format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// How CSV files are written.
    pub fn csv(self, csv: Csv) -> Self {
        Self { csv, ..self }
    }

    /// That of CSV and JSON Lines, such as `shift_jis`. UTF-8, UTF-16 and Windows-1252 are found by themselves.
    pub fn encoding(self, label: &str) -> Self {
        Self { encoding: Some(label.to_owned()), ..self }
    }

    /// Reads these columns as text, though they look like numbers: postcodes, for one.
    pub fn text(mut self, columns: &str) -> Self {
        self.text.push(columns.to_owned());
        self
    }

    /// Each TFRecord holds this many rows, or fewer. Each feature has the same number of values in every row.
    pub fn prebatch_size(self, rows: u64) -> Self {
        Self { prebatch_size: Some(rows), ..self }
    }

    /// The rule for the nulls in some columns. Of several, the last holds.
    pub fn nulls(self, columns: &str, rule: Nulls) -> Self {
        self.demand(columns, Demand::Nulls(rule))
    }

    /// Makes a [bad row](Self::skip_bad_rows) of one with a null here, or with another number of values.
    ///
    /// Without this such a row is an error once a tensor is made of it, which is too late to skip it.
    pub fn expect_width(self, column: &str, width: i64) -> Self {
        self.demand(column, Demand::Width(width))
    }

    /// The same for a row that has no class from 0 to `count - 1` here.
    pub fn expect_classes(self, column: &str, count: i64) -> Self {
        self.demand(column, Demand::Classes(count))
    }

    /// Leaves out up to this many bad rows in each epoch, over all workers, and counts them. One more is an error.
    ///
    /// A row is bad if it is damaged, has a value of another type than its column, or breaks what is expected.
    pub fn skip_bad_rows(self, most: u64) -> Self {
        Self { bad_rows: Some(most), ..self }
    }

    /// The memory that each process has for keeping decoded blocks. The default is 256 MiB, and 0 keeps none.
    ///
    /// A trainer has one budget for all its data: that of its last phase's source.
    pub fn cache_bytes(self, bytes: u64) -> Self {
        Self { budget: Budget::new(bytes), ..self }
    }

    /// The threads that read and decode on each worker. The default is 1, or 4 for an object store.
    pub fn readers(self, threads: usize) -> Self {
        Self { readers: Some(threads as u64), ..self }
    }

    /// Has a trainer list the files again before each epoch. Files that stay keep their sample ids.
    pub fn follow_files(self) -> Self {
        Self { follows: true, ..self }
    }

    /// A setting of the `object_store` crate, such as `aws_endpoint`, in place of the environment's.
    pub fn store_option(mut self, key: &str, value: &str) -> Self {
        self.store_options.0.insert(key.to_owned(), value.to_owned());
        self
    }

    fn demand(mut self, columns: &str, demand: Demand) -> Self {
        self.demands.push((columns.to_owned(), demand));
        self
    }

    /// What can be checked without opening a file.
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
            Location::Files(paths) => super::listing::check_paths(paths),
            _ if self.follows => Err(Error::settings("--follow-files needs files; give --train")),
            _ => Ok(()),
        }
    }

    /// The settings that change values without changing the manifest, to compare.
    pub(crate) fn describe_rules(&self) -> String {
        let Csv { decimal, dates, missing, .. } = &self.csv;
        let nulls = self.demands.iter().filter_map(|(columns, demand)| match demand {
            Demand::Nulls(Nulls::Fill(value)) => Some(format!("--nulls {columns}={value}")),
            Demand::Nulls(rule) => Some(format!("--nulls {columns}={}", format!("{rule:?}").to_lowercase())),
            _ => None,
        });
        let others = [
            decimal.map(|mark| format!("--decimal {mark}")),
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
    pub(crate) fn widened(mut self, extra: &[String]) -> Self {
        self.columns.iter_mut().for_each(|columns| columns.extend_from_slice(extra));
        self
    }

    pub(crate) fn most_bad_rows(&self) -> u64 {
        self.bad_rows.unwrap_or(0)
    }

    /// If these are files, they take from `other` each setting that they lack.
    pub(crate) fn read_like(self, other: &Self) -> Self {
        let (Location::Files(_), other) = (&self.location, other.clone()) else { return self };
        Self {
            columns: self.columns.or(other.columns),
            format: self.format.or(other.format),
            csv: if self.csv == Csv::default() { other.csv } else { self.csv },
            encoding: self.encoding.or(other.encoding),
            text: if self.text.is_empty() { other.text } else { self.text },
            prebatch_size: self.prebatch_size.or(other.prebatch_size),
            demands: [other.demands, self.demands].concat(),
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

    /// The same columns from other files.
    pub(crate) fn relocated(self, paths: &[PathBuf]) -> Self {
        Self { location: Location::Files(paths.to_vec()), ..self }
    }
}

impl<P: AsRef<Path>> From<P> for Source {
    fn from(path: P) -> Self {
        Self::files([path])
    }
}
