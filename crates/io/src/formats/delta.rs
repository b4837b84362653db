//! A Parquet file as its Delta table sees it: under the table's columns, and without its deleted rows.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, StringArray, UInt32Array, make_array};
use arrow::compute::{filter, take};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use epochflow_core::order::Key;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use super::parquet::ParquetFile;
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::listing::{TableColumn, TableFile};
use crate::schema::{cast_strictly, children, convert, usual_bytes};
use crate::storage::Blob;
use crate::{Error, Result};

pub(super) struct DeltaFile {
    file: ParquetFile,
    entry: Arc<TableFile>,
    schema: SchemaRef,
    /// Where the file has each column. It lacks the partition columns, and those that were added later.
    stored: Vec<Option<usize>>,
}

/// One block of the Parquet file.
struct Block {
    group: usize,
    rows: Range<u64>,
    /// Its first row within the file.
    first_row: u64,
    bytes: u64,
}

impl DeltaFile {
    pub(super) fn open(blob: Blob, entry: Arc<TableFile>) -> Result<Self> {
        let file = ParquetFile::open(blob)?;
        let fields = file.schema().fields().clone();
        let id = |field: &Field| field.metadata().get(PARQUET_FIELD_ID_META_KEY).cloned();
        let place = |TableColumn { physical, is_partition, .. }: &TableColumn| {
            let by_id = id(physical)
                .and_then(|wanted| fields.iter().position(|field| id(field).as_ref() == Some(&wanted)));
            let by_name =
                || fields.iter().position(|field| field.name().eq_ignore_ascii_case(physical.name()));
            by_id.or_else(by_name).filter(|_| !is_partition)
        };
        let columns = entry
            .columns
            .iter()
            .map(|column| Field::new(column.logical.name(), column.logical.data_type().clone(), true));
        let schema = Arc::new(Schema::new(columns.collect::<Fields>()));
        Ok(Self { stored: entry.columns.iter().map(place).collect(), file, entry, schema })
    }

    fn stored_columns(&self, columns: &[usize]) -> Vec<usize> {
        let mut stored: Vec<_> = columns.iter().filter_map(|&at| self.stored[at]).collect();
        stored.sort_unstable();
        stored
    }

    fn blocks(&self, stored: &[usize]) -> Vec<Block> {
        let mut blocks = Vec::new();
        let mut rows_before = 0;
        for (group, size) in self.file.row_groups(stored).into_iter().enumerate() {
            for start in (0..size.rows).step_by(size.block_rows() as usize) {
                let rows = start..size.rows.min(start + size.block_rows());
                let bytes = size.bytes / size.rows.div_ceil(size.block_rows());
                blocks.push(Block { group, rows, first_row: rows_before + start, bytes });
            }
            rows_before += size.rows;
        }
        blocks
    }

    fn deleted_in(&self, block: &Block) -> &[u64] {
        let edges = [block.first_row, block.first_row + block.rows.end - block.rows.start];
        let [start, end] = edges.map(|edge| self.entry.deleted.partition_point(|&row| row < edge));
        &self.entry.deleted[start..end]
    }

    /// Repeats a partition's value, or else a null.
    fn constant(&self, column: &TableColumn, rows: usize) -> Result<ArrayRef> {
        let to = column.logical.data_type();
        match self
            .entry
            .partition_values
            .get(column.physical.name())
            .filter(|value| column.is_partition && !value.is_empty())
        {
            Some(value) => Ok(take(
                &cast_strictly(&StringArray::from(vec![&value[..]]), to)?,
                &UInt32Array::from(vec![0; rows]),
                None,
            )?),
            None => Ok(arrow::array::new_null_array(to, rows)),
        }
    }
}

/// Gives the fields within an array the names of `to`, which has the same layout.
fn renamed(array: ArrayRef, to: &DataType) -> Result<ArrayRef> {
    if array.data_type() == to {
        return Ok(array);
    }
    let data = array.to_data();
    let inner = data.child_data().iter().zip(children(to));
    let inner = inner
        .map(|(child, to)| Ok(renamed(make_array(child.clone()), to)?.to_data()))
        .collect::<Result<_>>()?;
    Ok(make_array(data.into_builder().data_type(to.clone()).child_data(inner).build()?))
}

impl Fragment for DeltaFile {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        Key::new(self.file.fingerprint()).with(self.entry.fingerprint).bits()
    }

    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        let constants = columns.iter().filter(|&&at| self.stored[at].is_none());
        let row_bytes: u64 = constants.map(|&at| usual_bytes(self.schema.field(at).data_type())).sum();
        let live = |block: &Block| {
            let rows = block.rows.end - block.rows.start - self.deleted_in(block).len() as u64;
            RowGroup { rows, bytes: block.bytes + rows * row_bytes, divisible: false }
        };
        self.blocks(&self.stored_columns(columns)).iter().map(live).collect()
    }

    fn check(&self, columns: &[usize]) -> Result<Option<usize>> {
        self.file.check(&self.stored_columns(columns))
    }

    fn read(
        &self,
        columns: &[usize],
        group: usize,
        rows: Range<u64>,
        state: &mut ReadState,
    ) -> Result<Decoded> {
        let stored = self.stored_columns(columns);
        let block = self.blocks(&stored).swap_remove(group);
        let arrays = self.file.read(&stored, block.group, block.rows.clone(), state)?.columns;
        let mut stays = vec![true; (block.rows.end - block.rows.start) as usize];
        self.deleted_in(&block).iter().for_each(|row| stays[(row - block.first_row) as usize] = false);
        let stays = BooleanArray::from(stays);
        let read = |&at: &usize| {
            let column = &self.entry.columns[at];
            match self.stored[at].and_then(|place| stored.binary_search(&place).ok()) {
                Some(index) => convert(&filter(&arrays[index], &stays)?, column.physical.data_type())
                    .and_then(|array| renamed(array, column.logical.data_type())),
                None => self.constant(column, rows.end as usize),
            }
            .map_err(|error: Error| error.within(format!("column {:?}", column.logical.name())))
        };
        columns.iter().map(read).collect::<Result<Vec<_>>>().map(Decoded::from)
    }

    fn details(&self) -> Option<String> {
        Some(format!("version {0} of its table; add @v{0} to the path to keep to that", self.entry.version))
    }
}
