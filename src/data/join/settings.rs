//! [`Join`] and its rules.

use std::sync::{Arc, OnceLock};

use epochflow_io::columns;

use crate::data::manifest::Manifest;
use crate::data::source::Source;
use crate::{Error, Result};

const BROADCAST_BYTES: u64 = 256 << 20;

/// A table whose columns are added to each sample that has the same key. See [`Pipeline::join`](crate::Pipeline::join).
///
/// A key is a whole number or a text. Text that is exactly a number's digits matches that number, and a null matches nothing.
///
/// ```
/// use epochflow::data::{Join, Unmatched};
/// use epochflow::prelude::*;
///
/// let items = Join::new("items.parquet", "item_id").right_on("id").unmatched(Unmatched::Drop);
/// let clicks = Pipeline::read("clicks").join(items).batch(1024);
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias("merge", "lookup", "side_input"))]
pub struct Join {
    source: Source,
    pub(crate) on: String,
    pub(crate) right_on: String,
    pub(super) prefix: String,
    pub(crate) unmatched: Unmatched,
    pub(super) repeated: RepeatedKeys,
    pub(crate) broadcast_bytes: u64,
    /// The fingerprint of a table that has no paths. Clones share it, since finding it reads all rows.
    fingerprint: Arc<OnceLock<Result<u64>>>,
}

/// What becomes of a sample whose key the table lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unmatched {
    /// It is a [bad row](Source::skip_bad_rows), which ends the run unless those are skipped.
    #[default]
    Error,
    /// It is dropped, as in an inner join, and the audit counts it.
    Drop,
    /// It gets nulls, as in a left join.
    Null,
}

/// Which row counts if the table has a key more than once. A join never repeats a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RepeatedKeys {
    /// The table is refused before training.
    #[default]
    Error,
    /// The first in file order counts.
    First,
    /// The last in file order counts.
    Last,
}

impl Join {
    /// Joins all other columns of `table` where it and the samples agree in the column `on`. The table is read by the
    /// settings of its own [`Source`], which no flag changes.
    pub fn new(table: impl Into<Source>, on: &str) -> Self {
        Self {
            source: table.into().cache_bytes(0),
            on: on.to_owned(),
            right_on: on.to_owned(),
            prefix: String::new(),
            unmatched: Unmatched::default(),
            repeated: RepeatedKeys::default(),
            broadcast_bytes: BROADCAST_BYTES,
            fingerprint: Arc::default(),
        }
    }

    /// Names the table's key column, if that differs from the samples'.
    pub fn right_on(self, column: &str) -> Self {
        Self { right_on: column.to_owned(), fingerprint: Arc::default(), ..self }
    }

    /// Puts `prefix` before the name of each joined column.
    pub fn prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.to_owned(), ..self }
    }

    /// Sets the rule for samples whose key the table lacks. The default is an error.
    pub fn unmatched(self, rule: Unmatched) -> Self {
        Self { unmatched: rule, ..self }
    }

    /// Sets the rule for keys that the table has more than once. The default is an error.
    pub fn repeated_keys(self, rule: RepeatedKeys) -> Self {
        Self { repeated: rule, ..self }
    }

    /// Sets the most memory for a table that every process holds whole. A larger one is divided among the workers by
    /// key. The default is 256 MiB, and the choice changes no result.
    #[doc(alias = "autoBroadcastJoinThreshold")]
    pub fn broadcast_bytes(self, bytes: u64) -> Self {
        Self { broadcast_bytes: bytes, ..self }
    }

    /// Lists and checks the table's files.
    pub(crate) fn open(&self) -> Result<Manifest> {
        if self.source.follows || self.source.shares().is_some() {
            return Err(Error::settings("its files can be neither followed nor mixed; give plain files"));
        }
        let mut source = self.source.clone().with_extra_columns(std::slice::from_ref(&self.right_on));
        // As numbers, the keys 007 and 7 of a text file would be one.
        source.code_columns.push(self.right_on.clone());
        let manifest = Manifest::open(&source)?;
        if manifest.rows() == 0 {
            return Err(Error::data("it has no rows; check the path"));
        }
        let missing = || columns::missing(&manifest.schema, &self.right_on);
        columns::find(&manifest.schema, &self.right_on)?.ok_or_else(missing)?;
        Ok(manifest)
    }

    /// Tells this table from others with the same settings.
    pub(crate) fn identity(&self) -> Result<String> {
        Ok(match self.source.paths_without_secrets() {
            paths if paths.is_empty() => {
                let fingerprint = self.fingerprint.get_or_init(|| Ok(self.open()?.fingerprint())).clone()?;
                format!("{}, {fingerprint}", self.describe())
            }
            paths => format!("{}, {paths:?}", self.describe()),
        })
    }

    /// Says in an error that it is about the table.
    pub(crate) fn blame(&self, error: Error) -> Error {
        let hint = if error.kind() == crate::ErrorKind::Data && error.to_string().contains(" --") {
            ", whose Source has a method in the place of each flag"
        } else {
            ""
        };
        error.within(format!("the table joined on {:?}{hint}", self.on))
    }

    /// Describes the settings that shape the samples.
    pub(crate) fn describe(&self) -> String {
        let Self { on, right_on, prefix, unmatched, repeated, source, .. } = self;
        format!(
            "{on:?} = {right_on:?}, prefix {prefix:?}, unmatched {unmatched:?}, repeated keys {repeated:?}, read by {}",
            source.describe_rules()
        )
    }
}
