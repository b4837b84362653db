//! Reads blocks under the manifest's schema and rules, or takes them from its cache.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, RecordBatchOptions};

use super::Manifest;
use super::formats::{Cursor, Decoded};
use super::manifest::Block;
use super::opening::{Origin, decoding};
use super::schema::convert;
use crate::{Error, Result};

/// All rows of a block, with placeholders for those that are to be left out.
pub(crate) struct Rows {
    pub(crate) records: RecordBatch,
    pub(crate) flaws: Flaws,
}

#[derive(Default)]
pub(crate) struct Flaws {
    /// What is wrong with each row that counts against the limit.
    pub(crate) bad: BTreeMap<usize, String>,
    /// Other rows, which a rule leaves out.
    pub(crate) skipped: BTreeSet<usize>,
}

impl Flaws {
    /// Which of `rows` stay. `None` if all do.
    pub(crate) fn mask(&self, rows: usize) -> Option<BooleanArray> {
        let mut stays = (!self.bad.is_empty() || !self.skipped.is_empty()).then(|| vec![true; rows])?;
        self.bad.keys().chain(&self.skipped).for_each(|&row| stays[row] = false);
        Some(stays.into())
    }
}

/// For one thread.
pub(crate) struct Reader {
    manifest: Arc<Manifest>,
    cursor: Cursor,
}

impl Reader {
    pub(crate) fn new(manifest: Arc<Manifest>) -> Self {
        Self { manifest, cursor: None }
    }

    pub(crate) fn read(&mut self, block: u32) -> Result<Arc<Rows>> {
        let manifest = &self.manifest;
        if let Some(rows) = manifest.cache.get(block) {
            return Ok(rows);
        }
        let rows = Arc::new(manifest.decode(block, &mut self.cursor)?);
        if manifest.files[manifest.blocks[block as usize].file]
            .content
            .iter()
            .all(|(file, _)| file.stored.is_worth_caching())
        {
            manifest.cache.offer(block, &rows);
        }
        Ok(rows)
    }
}

impl Manifest {
    pub(super) fn decode(&self, block: u32, cursor: &mut Cursor) -> Result<Rows> {
        let block = &self.blocks[block as usize];
        decoding(|| self.conform(block, cursor))
            .map_err(|error| error.within(self.name_rows(block.ids.clone())))
    }

    fn conform(&self, block: &Block, cursor: &mut Cursor) -> Result<Rows> {
        let gone =
            || Error::data("the file is gone or changed on this host, and this epoch needs it; put it back");
        let (file, places) = self.files[block.file].content.as_ref().ok_or_else(gone)?;
        let len = (block.ids.end - block.ids.start) as usize;
        let Decoded { columns, bad } = file.stored.read(
            &places.stored,
            block.group,
            block.first_row..block.first_row + len as u64,
            cursor,
        )?;
        if let Some(column) = columns.iter().find(|column| column.len() != len) {
            return Err(Error::data(format!(
                "{} rows were there to read; replace the file or leave it out",
                column.len()
            )));
        }
        let mut flaws = Flaws { bad, ..Flaws::default() };
        let arrays = self.schema.fields().iter().zip(&places.origins).zip(&self.rules).map(
            |((field, origin), rule)| {
                let (name, to) = (field.name(), field.data_type());
                let array = match origin {
                    Origin::Stored(at) => convert(&columns[*at], to).map_err(|error| {
                        Error::data(format!(
                            "column {name:?} cannot be read as {to} ({error}); write all files with one type"
                        ))
                    })?,
                    Origin::Constant(constant) => {
                        self.catalogue.column(&file.constants, constant, to, len)?
                    }
                };
                rule.apply(name, array, &mut flaws)
            },
        );
        let options = RecordBatchOptions::new().with_row_count(Some(len));
        let records =
            RecordBatch::try_new_with_options(self.schema.clone(), arrays.collect::<Result<_>>()?, &options)?;
        Ok(Rows { records, flaws })
    }
}
