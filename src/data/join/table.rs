//! The rows of a joined table that one worker or one process holds, with an index by key.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions, new_null_array};
use arrow::datatypes::{Field, Schema, SchemaRef};
use epochflow_io::columns;
use serde::{Deserialize, Serialize};

use super::keys::JoinKey;
use super::record::JoinRecord;
use super::settings::{Join, RepeatedKeys};
use crate::data::manifest::Manifest;
use crate::data::samples::{Samples, SortKey};
use crate::order::Key;
use crate::{Error, Result};

/// About this much memory goes to each row's id and its place in the index.
const ROW_OVERHEAD_BYTES: u64 = 64;

pub(crate) struct JoinTable {
    pub(crate) record: JoinRecord,
    /// Whether it has only the keys that its worker owns.
    pub(crate) is_partitioned: bool,
    pub(crate) row_bytes: u64,
    join: Join,
    manifest: Arc<Manifest>,
    /// The joined columns, and where the table's files have them.
    schema: SchemaRef,
    columns: Vec<usize>,
    /// The first chunk is one row of nulls.
    chunks: Vec<Samples>,
    /// Each key's chunk and row.
    index: HashMap<JoinKey, (u32, u32)>,
    zero_padded_key: Option<JoinKey>,
}

/// The table's answer to some keys.
#[derive(Serialize, Deserialize)]
pub(crate) struct Matches {
    /// There is a row for each key, with nulls if it was not found.
    rows: Samples,
    pub(crate) is_found: Vec<bool>,
}

impl JoinTable {
    /// Makes a table with no rows yet. It is partitioned only if it is large and there are several processes.
    pub(crate) fn new(join: &Join, manifest: Arc<Manifest>, processes: usize) -> Result<Self> {
        let key = columns::find(&manifest.schema, &join.right_on)?;
        let columns: Vec<_> = (0..manifest.schema.fields().len()).filter(|&at| Some(at) != key).collect();
        let joined = |field: &Field| {
            field.clone().with_name(format!("{}{}", join.prefix, field.name())).with_nullable(true)
        };
        let fields: Vec<_> = columns.iter().map(|&at| joined(manifest.schema.field(at))).collect();
        let nulls = fields.iter().map(|field| new_null_array(field.data_type(), 1)).collect();
        let schema = Arc::new(Schema::new(fields));
        let one_row = RecordBatchOptions::new().with_row_count(Some(1));
        let nulls = RecordBatch::try_new_with_options(schema.clone(), nulls, &one_row)?;
        let bytes = manifest.rows().saturating_mul(manifest.row_bytes() + ROW_OVERHEAD_BYTES);
        Ok(Self {
            record: JoinRecord::new(join, &manifest),
            is_partitioned: processes > 1 && bytes > join.broadcast_bytes,
            row_bytes: manifest.row_bytes(),
            join: join.clone(),
            manifest,
            schema,
            columns,
            chunks: vec![Samples::new(nulls, 0, SortKey::new(0), 0, Key::new(0))],
            index: HashMap::new(),
            zero_padded_key: None,
        })
    }

    /// Cuts some of the table's rows into a part for each worker.
    pub(crate) fn deal(&self, rows: &Samples, workers: usize) -> Result<Vec<Samples>> {
        let mut picks = vec![Vec::new(); workers];
        for (row, key) in self.keys_of(rows)?.iter().enumerate() {
            picks[(key.route() % workers as u64) as usize].push((0, row));
        }
        picks.iter().map(|picks| Samples::gather(&[rows], picks)).collect()
    }

    /// Adds some of the table's rows. They may come in any order.
    pub(crate) fn add(&mut self, rows: &Samples) -> Result<()> {
        let keys = self.keys_of(rows)?;
        self.zero_padded_key =
            self.zero_padded_key.take().or_else(|| keys.iter().find(|key| key.is_zero_padded()).cloned());
        let arrays = self.columns.iter().map(|&at| rows.records().column(at).clone()).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
        let chunk = self.chunks.len() as u32;
        self.chunks.push(rows.replace_records(RecordBatch::try_new_with_options(
            self.schema.clone(),
            arrays,
            &options,
        )?)?);

        for ((row, key), &id) in (0..).zip(keys).zip(rows.ids()).filter(|((_, key), _)| *key != JoinKey::Null)
        {
            let mut known = match self.index.entry(key) {
                Entry::Occupied(known) => known,
                Entry::Vacant(place) => {
                    place.insert((chunk, row));
                    continue;
                }
            };
            let other = self.chunks[known.get().0 as usize].ids()[known.get().1 as usize];
            if self.join.repeated == RepeatedKeys::Error {
                let [first, second] =
                    [id.min(other), id.max(other)].map(|id| self.manifest.name_rows(id..id + 1));
                return Err(Error::data(format!(
                    "the key {} is in {first} and in {second}; remove one, or choose with Join::repeated_keys",
                    known.key()
                )));
            }
            if (id < other) == (self.join.repeated == RepeatedKeys::First) {
                known.insert((chunk, row));
            }
        }
        Ok(())
    }

    pub(crate) fn find<'a>(&self, keys: impl Iterator<Item = &'a JoinKey>) -> Result<Matches> {
        let picks: Vec<_> = keys.map(|key| self.index.get(key).copied().unwrap_or((0, 0))).collect();
        let is_found = picks.iter().map(|&(chunk, _)| chunk > 0).collect();
        Ok(Matches { rows: Samples::gather_among(&self.chunks, &picks)?, is_found })
    }

    /// Returns the samples with the joined columns. `places` has each row's answer, and its row in that.
    pub(crate) fn attach(
        &self,
        samples: &Samples,
        answers: &[Matches],
        places: &[(usize, usize)],
    ) -> Result<Samples> {
        let own = samples.records();
        if let Some(key) = &self.zero_padded_key
            && samples.column(&self.join.on)?.data_type().is_numeric()
        {
            return Err(Error::data(format!(
                "the table has the key {key}, which no number matches, and the samples' {:?} holds numbers; read that with --text, or write the table's keys as numbers",
                self.join.on
            )));
        }
        if let Some(field) =
            self.schema.fields().iter().find(|field| own.column_by_name(field.name()).is_some())
        {
            return Err(Error::settings(format!(
                "the samples and the table both have a column {:?}; give Join::prefix, or read fewer columns",
                field.name()
            )));
        }
        let joined = match answers {
            [only] => only.rows.clone(),
            _ => Samples::gather(&answers.iter().map(|answer| &answer.rows).collect::<Vec<_>>(), places)?,
        };
        let fields: Vec<_> = own.schema_ref().fields().iter().chain(self.schema.fields()).cloned().collect();
        let arrays = [own.columns(), joined.records().columns()].concat();
        samples.replace_records(RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays)?)
    }

    fn keys_of(&self, rows: &Samples) -> Result<Vec<JoinKey>> {
        rows.join_keys(&self.join.right_on).map_err(|error| self.manifest.locate(error))
    }
}
