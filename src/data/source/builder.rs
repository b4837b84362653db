//! [`Source`] and its public methods.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use epochflow_io::options::{CsvOptions, Format};
use epochflow_io::table::Table;

use super::budget::Budget;
use super::csv::Csv;
use super::inherited::{Pinned, TrainingSchema};
use super::nulls::{Constraint, Nulls};
use super::shares::Shares;
#[cfg(feature = "arrow2")]
use crate::{Error, Result};

const CACHE_BYTES: u64 = 256 << 20;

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
#[doc(alias = "Dataset")]
pub struct Source {
    pub(in crate::data) location: Location,
    pub(in crate::data) columns: Option<Vec<String>>,
    pub(super) format: Option<Format>,
    pub(super) document_column: Option<String>,
    pub(crate) csv: CsvOptions,
    pub(super) encoding: Option<String>,
    pub(super) assumes_windows_1252: bool,
    pub(in crate::data) text: Vec<String>,
    /// More such columns, which stay as they are if they hold lists.
    pub(crate) code_columns: Vec<String>,
    /// The columns that a tokenizer gets, which has its own rules for accents.
    pub(crate) tokenized_columns: Vec<String>,
    pub(super) prebatch_size: Option<u64>,
    pub(in crate::data) constraints: Vec<(String, Constraint)>,
    pub(super) bad_rows: Option<u64>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) follows: bool,
    pub(crate) readers: Option<u64>,
    pub(super) store_options: Secrets,
    /// Whether to take the test set from a directory that has a training set and a test set.
    pub(crate) held_out: bool,
    /// Whether the files may lack named columns, since a prediction needs no labels.
    pub(crate) may_lack_columns: bool,
    pub(crate) training_schema: TrainingSchema,
    /// How an earlier start has read this data, if it must give the same rows again.
    pub(crate) pinned: Option<Pinned>,
}

#[derive(Clone, Debug)]
pub(in crate::data) enum Location {
    Files(Vec<PathBuf>),
    Memory(Vec<RecordBatch>),
    Tables(Tables),
    Mixture(Vec<Source>, Shares),
}

#[derive(Clone)]
pub(in crate::data) struct Tables(pub(in crate::data) Vec<Arc<dyn Table>>);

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
    /// Reads files, directories, glob patterns or URLs, in any [`Format`] and any mix of them.
    ///
    /// Files are sorted by path, and one that is named twice is read once. Every process of a
    /// cluster must see the same files, though not at the same mount point.
    pub fn files(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        Self::at(Location::Files(paths.into_iter().map(|path| path.as_ref().to_owned()).collect()))
    }

    /// Reads Arrow batches in memory. Every process of a cluster must hold the same ones.
    pub fn batches(batches: impl IntoIterator<Item = RecordBatch>) -> Self {
        Self::at(Location::Memory(batches.into_iter().collect()))
    }

    /// Reads chunks of the arrow2 crate. Their buffers are shared and not copied.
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

    /// Reads tables of your own, one after another.
    pub fn tables(tables: impl IntoIterator<Item = impl Table>) -> Self {
        Self::at(Location::Tables(Tables(tables.into_iter().map(|table| Arc::new(table) as _).collect())))
    }

    pub(super) fn at(location: Location) -> Self {
        Self {
            location,
            columns: None,
            format: None,
            document_column: None,
            csv: CsvOptions::default(),
            encoding: None,
            assumes_windows_1252: false,
            text: Vec::new(),
            code_columns: Vec::new(),
            tokenized_columns: Vec::new(),
            prebatch_size: None,
            constraints: Vec::new(),
            bad_rows: None,
            budget: Budget::new(CACHE_BYTES),
            follows: false,
            readers: None,
            store_options: Secrets::default(),
            held_out: false,
            may_lack_columns: false,
            training_schema: TrainingSchema::default(),
            pinned: None,
        }
    }

    /// Reads only these columns instead of all of the first file's.
    pub fn columns(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: Some(columns.into_iter().map(Into::into).collect()), ..self }
    }

    /// Reads one column of documents. A table must have that column, and any other file is one document.
    ///
    /// A file named `.txt`, `.text` or `.md` is [text](Format::Text) whatever it holds, and one named `.bin` holds
    /// [tokens](Format::Tokens). Without this call, text of no known format is read as CSV.
    #[doc(alias("corpus", "plain_text"))]
    pub fn documents(self, column: &str) -> Self {
        let columns = self.columns.or(Some(vec![column.to_owned()]));
        Self { document_column: Some(column.to_owned()), columns, ..self }
    }

    /// Sets the format of all files, instead of what each one's content and name show.
    pub fn format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// Says how CSV files are written.
    pub fn csv(self, csv: Csv) -> Self {
        Self { csv: csv.0, ..self }
    }

    /// Sets the encoding of text files, such as `shift_jis`. UTF-8, Windows-1252 and any file with a
    /// byte order mark are detected without it.
    pub fn encoding(self, label: &str) -> Self {
        Self { encoding: Some(label.to_owned()), ..self }
    }

    /// Reads these columns as text, though they look like numbers: postcodes, for one.
    pub fn text(mut self, columns: &str) -> Self {
        self.text.push(columns.to_owned());
        self
    }

    /// Says that each TFRecord holds this many rows, or fewer. Each feature must have the same number of
    /// values in every row.
    pub fn prebatch_size(self, rows: u64) -> Self {
        Self { prebatch_size: Some(rows), ..self }
    }

    /// Sets the rule for the nulls in some columns. Of several rules for a column, the last holds.
    pub fn nulls(self, columns: &str, rule: Nulls) -> Self {
        self.constraint(columns, Constraint::Nulls(rule))
    }

    /// Makes a row [bad](Self::skip_bad_rows) if it has a null in this column, or another number of values.
    ///
    /// Without this such a row is an error once a tensor is made of it, which is too late to skip it.
    pub fn expect_width(self, column: &str, width: i64) -> Self {
        self.constraint(column, Constraint::Width(width))
    }

    /// Makes a row [bad](Self::skip_bad_rows) if this column holds no class from 0 to `count - 1`.
    pub fn expect_classes(self, column: &str, count: i64) -> Self {
        self.constraint(column, Constraint::Classes(count))
    }

    /// Leaves out up to this many bad rows in each epoch, over all workers, and counts them. One more is an error.
    ///
    /// A row is bad if it is damaged, has a value of another type than its column, breaks what is expected, or a stage
    /// returns an [error](crate::Samples::error) about it.
    pub fn skip_bad_rows(self, most: u64) -> Self {
        Self { bad_rows: Some(most), ..self }
    }

    /// Sets the memory that each process has for keeping decoded blocks and their tokens. The default is 256 MiB, and 0 keeps
    /// none.
    ///
    /// A trainer has one budget for all its data: that of its last phase's source.
    pub fn cache_bytes(self, bytes: u64) -> Self {
        Self { budget: Budget::new(bytes), ..self }
    }

    /// Sets the number of threads that read and decode on each worker. The default is 1, or 4 for an object
    /// store. A stage may take as many, even if the cores are fewer.
    #[doc(alias = "num_workers")]
    pub fn readers(self, threads: usize) -> Self {
        Self { readers: Some(threads as u64), ..self }
    }

    /// Makes a trainer list the files again before each epoch. Files that stay keep their sample ids.
    pub fn follow_files(self) -> Self {
        Self { follows: true, ..self }
    }

    /// Sets an option of the `object_store` crate, such as `aws_endpoint`, in place of the environment's.
    pub fn store_option(mut self, key: &str, value: &str) -> Self {
        self.store_options.0.insert(key.to_owned(), value.to_owned());
        self
    }

    fn constraint(mut self, columns: &str, constraint: Constraint) -> Self {
        self.constraints.push((columns.to_owned(), constraint));
        self
    }
}

impl<P: AsRef<Path>> From<P> for Source {
    fn from(path: P) -> Self {
        Self::files([path])
    }
}
