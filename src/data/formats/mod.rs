//! The file formats, behind what the manifest needs from each.

mod archive;
mod chunks;
mod csv;
mod detect;
mod idx;
mod image;
mod ipc;
mod json;
mod npy;
mod own;
mod parquet;

mod raw;
mod text;
mod tfrecord;

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;

pub use self::csv::{Csv, DateOrder};
pub use self::detect::Format;
pub(super) use self::detect::open;
pub(super) use self::npy::{NPY_MAGIC, NpyCells};
pub use self::own::Table;
pub(super) use self::own::{InMemory, Own};
pub(crate) use self::tfrecord::checksum as record_checksum;
use crate::{Error, Result};

/// A larger group is split. Both limits shape the sample order, so they must not change.
const BLOCK_BYTES: u64 = 16 << 20;
const BLOCK_ROWS: u64 = 1 << 16;

/// Whatever a format keeps between one read and the next, on one thread.
pub(super) type Cursor = Option<Box<dyn Any + Send>>;

/// One file, or one table of the user's. Lists of columns rise.
pub(super) trait Stored: Send + Sync {
    fn schema(&self) -> SchemaRef;

    /// A hash of the contents, or of a summary of them, that ignores the path and the clock.
    fn fingerprint(&self) -> u64;

    /// The runs of rows that no block may straddle, with the decoded size of `columns` in each.
    fn groups(&self, columns: &[usize]) -> Vec<Group>;

    /// One block of a group.
    fn read(&self, columns: &[usize], group: usize, rows: Range<u64>, cursor: &mut Cursor)
    -> Result<Decoded>;

    /// Refuses columns that cannot be read. It may name a group in which they have a bad row.
    fn check(&self, _columns: &[usize]) -> Result<Option<usize>> {
        Ok(None)
    }

    /// What was guessed about the file, which the user should know.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// How the file is read, beyond its format. It may explain why a column is missing.
    fn details(&self) -> Option<String> {
        None
    }

    /// False if reading costs nothing.
    fn is_worth_caching(&self) -> bool {
        true
    }
}

#[derive(Clone, Copy)]
pub(super) struct Group {
    pub(super) rows: u64,
    pub(super) bytes: u64,
    /// Otherwise it is one block.
    pub(super) divisible: bool,
}

impl Group {
    /// The rows of each of its blocks but the last, which may have fewer.
    pub(super) fn block_rows(&self) -> u64 {
        let parts = self.bytes.div_ceil(BLOCK_BYTES).max(self.rows.div_ceil(BLOCK_ROWS));
        self.rows.div_ceil(if self.divisible { parts.max(1) } else { 1 }).max(1)
    }
}

#[derive(Default)]
pub(super) struct Decoded {
    /// Those that were asked for. A bad row has placeholders.
    pub(super) columns: Vec<ArrayRef>,
    /// What is wrong with each bad row.
    pub(super) bad: BTreeMap<usize, String>,
}

impl From<Vec<ArrayRef>> for Decoded {
    fn from(columns: Vec<ArrayRef>) -> Self {
        Self { columns, bad: BTreeMap::new() }
    }
}

fn damaged(format: &str, cause: impl Display) -> Error {
    Error::data(format!("cannot be read as {format} ({cause}); replace the file or leave it out"))
}

/// The start of a value, in quotes, for a message.
pub(super) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// A file with no good record has no column to ask for, so its first bad one, in the group `all_bad`, is the best message.
fn unless_all_bad<S: Stored>(file: S, all_bad: Option<usize>) -> Result<S> {
    let Some(group) = all_bad else { return Ok(file) };
    Err(Error::data(file.read(&[], group, 0..0, &mut None)?.bad.into_values().next().unwrap_or_default()))
}
