//! Reads blocks under the manifest's schema and rules, or takes them from its cache.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{RecordBatch, RecordBatchOptions, new_null_array};
use epochflow_io::columns;
use epochflow_io::errors::catch_decoder_panic;
use epochflow_io::fragment::{Decoded, ReadState};
use epochflow_io::schema::convert;

use super::blocks::{Block, Manifest};
use super::cache::Rows;
use super::projection::ColumnInput;
use crate::data::arrays::RejectedRows;
use crate::{Error, Result};

/// Reads blocks on one thread.
pub(crate) struct Reader {
    pub(super) manifest: Arc<Manifest>,
    state: ReadState,
}

impl Reader {
    pub(crate) fn new(manifest: Arc<Manifest>) -> Self {
        Self { manifest, state: None }
    }

    pub(crate) fn read(&mut self, block: u32) -> Result<Arc<Rows>> {
        let manifest = &self.manifest;
        if let Some(rows) = manifest.cache.get(block) {
            return Ok(rows);
        }
        let rows = Arc::new(manifest.decode(block, &mut self.state)?);
        let prefers_tokens = manifest.cache.prefers_tokens.load(Relaxed);
        let file = manifest.files[manifest.blocks[block as usize].file].content();
        if file.is_some_and(|(file, _)| {
            file.fragment.is_worth_caching() && (file.is_remote() || !prefers_tokens)
        }) {
            manifest.cache.offer(block, &rows);
        }
        Ok(rows)
    }

    /// Reads one column of a block. A reader that does so must read nothing else.
    pub(crate) fn read_column(&mut self, block: u32, column: &str) -> Result<Rows> {
        let schema = &self.manifest.schema;
        let at = columns::find(schema, column)?.ok_or_else(|| columns::missing(schema, column))?;
        self.manifest.decode_columns(block, Some(at), &mut self.state)
    }
}

impl Manifest {
    /// Keeps the cache's budget for tokens, and for blocks that come over the network.
    pub(crate) fn prefer_tokens(&self) {
        self.cache.prefers_tokens.store(true, Relaxed);
    }

    pub(super) fn decode(&self, block: u32, state: &mut ReadState) -> Result<Rows> {
        self.decode_columns(block, None, state)
    }

    /// Decodes all columns, or `only` the one of this index.
    fn decode_columns(&self, block: u32, only: Option<usize>, state: &mut ReadState) -> Result<Rows> {
        let block = &self.blocks[block as usize];
        catch_decoder_panic(|| self.conform(block, only, state))
            .map_err(|error| error.within(self.name_rows(block.ids.clone())))
    }

    fn conform(&self, block: &Block, only: Option<usize>, state: &mut ReadState) -> Result<Rows> {
        let gone =
            || Error::data("the file is gone or changed on this host, and this epoch needs it; put it back");
        let (file, projection) = self.files[block.file].content().ok_or_else(gone)?;
        let len = (block.ids.end - block.ids.start) as usize;
        let wanted = only.map_or(0..self.rules.len(), |at| at..at + 1);
        let stored = match only.map(|at| &projection.inputs[at]) {
            None => 0..projection.stored.len(),
            Some(ColumnInput::Stored(at)) => *at..at + 1,
            Some(_) => 0..0,
        };
        let Decoded { columns, bad } = file.fragment.read(
            &projection.stored[stored.clone()],
            block.group,
            block.first_row..block.first_row + len as u64,
            state,
        )?;
        if let Some(column) = columns.iter().find(|column| column.len() != len) {
            return Err(Error::data(format!(
                "{} rows were there to read; replace the file or leave it out",
                column.len()
            )));
        }
        let mut rejected = RejectedRows { bad, ..RejectedRows::default() };
        let fields = self.schema.fields().iter().zip(&projection.inputs).zip(&self.rules);
        let arrays = fields.skip(wanted.start).take(wanted.len()).map(|((field, input), rule)| {
            let name = field.name();
            let to = field.data_type();
            let array = match input {
                ColumnInput::Stored(at) => convert(&columns[at - stored.start], to).map_err(|error| {
                    Error::data(format!(
                        "column {name:?} cannot be read as {to} ({error}); write all files with one type"
                    ))
                })?,
                ColumnInput::Absent => new_null_array(to, len),
                ColumnInput::Path(path_column) => {
                    self.path_schema.column(&file.path_columns, path_column, to, len)?
                }
            };
            rule.apply(name, array, &mut rejected)
        });
        let options = RecordBatchOptions::new().with_row_count(Some(len));
        let schema = match only {
            Some(at) => Arc::new(self.schema.project(&[at])?),
            None => self.schema.clone(),
        };
        let records = RecordBatch::try_new_with_options(schema, arrays.collect::<Result<_>>()?, &options)?;
        Ok(Rows { records, rejected })
    }
}
