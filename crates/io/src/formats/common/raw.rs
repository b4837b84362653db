//! Arrays that lie in a file as they would in memory, as in npy and IDX.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayData, ArrayRef, BinaryArray, BooleanArray, Date32Array, FixedSizeListArray, StringArray, make_array,
};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use bytes::Bytes;
use epochflow_core::order::Key;

use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::limits::{DECODED_BYTES, NESTING};
use crate::storage::Blob;
use crate::{Error, Result};

/// The type and shape of one row's values.
#[derive(Clone, PartialEq)]
pub(crate) struct Cell {
    /// A primitive, `Boolean` as a byte, `Utf8` as padded UTF-32, or padded `Binary`.
    pub(crate) element: DataType,
    pub(crate) element_bytes: usize,
    pub(crate) big_endian: bool,
    pub(crate) shape: Vec<u64>,
}

impl Cell {
    /// Returns its size, or `None` if it is empty or past the limits.
    pub(crate) fn bytes(&self) -> Option<u64> {
        let bytes =
            self.shape.iter().try_fold(self.element_bytes as u64, |all, &one| all.checked_mul(one))?;
        (self.shape.len() <= NESTING && (1..DECODED_BYTES).contains(&bytes)).then_some(bytes)
    }

    fn data_type(&self) -> DataType {
        self.shape
            .iter()
            .rev()
            .fold(self.element.clone(), |item, &len| DataType::new_fixed_size_list(item, len as i32, true))
    }

    /// Returns the Fortran-order index of each element, in C order.
    pub(crate) fn fortran_indices(&self) -> Vec<u64> {
        let mut stride = 1;
        self.shape.iter().fold(vec![0], |indices, &len| {
            let step = stride;
            stride *= len;
            indices.into_iter().flat_map(|index| (0..len).map(move |at| index + at * step)).collect()
        })
    }

    /// Decodes whole rows that are in C order.
    pub(crate) fn decode(&self, mut bytes: Bytes) -> Result<ArrayRef> {
        if self.big_endian != cfg!(target_endian = "big") && self.element != DataType::Binary {
            let mut swapped = bytes.to_vec();
            swapped
                .chunks_exact_mut(if self.element == DataType::Utf8 { 4 } else { self.element_bytes })
                .for_each(<[u8]>::reverse);
            bytes = swapped.into();
        }
        let elements = bytes.chunks_exact(self.element_bytes);
        let mut values: ArrayRef = match self.element {
            DataType::Boolean => Arc::new(elements.map(|byte| Some(byte[0] != 0)).collect::<BooleanArray>()),
            DataType::Date32 => {
                // Days take 64 bits. NumPy's "not a time" is the lowest number, which does not fit in 32.
                Arc::new(
                    bytes
                        .as_chunks()
                        .0
                        .iter()
                        .map(|&days| i32::try_from(i64::from_ne_bytes(days)).ok())
                        .collect::<Date32Array>(),
                )
            }
            DataType::Binary => Arc::new(BinaryArray::from_iter_values(
                elements.map(|one| &one[..one.iter().rposition(|&byte| byte != 0).map_or(0, |at| at + 1)]),
            )),
            DataType::Utf8 => Arc::new(StringArray::from_iter_values(elements.map(|one| {
                let codes = one
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&code| u32::from_ne_bytes(code))
                    .take_while(|&code| code != 0);
                codes
                    .map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
                    .collect::<String>()
            }))),
            _ => {
                let is_time = |one: &[u8]| one != i64::MIN.to_ne_bytes();
                let times = self.element.is_temporal().then(|| elements.clone().map(is_time).collect());
                let data = ArrayData::builder(self.element.clone())
                    .len(elements.len())
                    .nulls(times)
                    .align_buffers(true);
                make_array(data.add_buffer(Buffer::from(bytes.clone())).build()?)
            }
        };
        for &len in self.shape.iter().rev() {
            let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
            values = Arc::new(FixedSizeListArray::try_new(item, len as i32, values, None)?);
        }
        Ok(values)
    }
}

#[derive(Clone)]
pub(crate) struct RawColumn {
    /// The bytes of all rows, and nothing else.
    pub(crate) blob: Blob,
    pub(crate) cell: Cell,
    pub(crate) rows: u64,
    /// The offset of the cell within a record.
    pub(crate) offset: u64,
    /// Whether the array is in Fortran order, where the rows are the fastest dimension.
    pub(crate) fortran: bool,
}

impl RawColumn {
    fn read(&self, rows: &Range<u64>) -> Result<ArrayRef> {
        let size = self.cell.element_bytes;
        let cell_bytes = self.cell.bytes().unwrap_or(1) as usize;
        if self.fortran {
            let slice = |index: u64| {
                (index * self.rows + rows.start) * size as u64..(index * self.rows + rows.end) * size as u64
            };
            let slices = self
                .blob
                .read_many(&self.cell.fortran_indices().into_iter().map(slice).collect::<Vec<_>>())?;
            let mut bytes = Vec::with_capacity(slices.len() * slices[0].len());
            for at in (0..slices[0].len()).step_by(size) {
                slices.iter().for_each(|slice| bytes.extend_from_slice(&slice[at..at + size]));
            }
            return self.cell.decode(bytes.into());
        }
        let stride = self.blob.len() / self.rows;
        let records = self.blob.read(rows.start * stride..rows.end * stride)?;
        if stride == cell_bytes as u64 {
            return self.cell.decode(records);
        }
        self.cell.decode(
            records
                .chunks(stride as usize)
                .flat_map(|record| &record[self.offset as usize..][..cell_bytes])
                .copied()
                .collect(),
        )
    }
}

/// Columns with the same number of rows.
pub(crate) struct RawTable {
    schema: SchemaRef,
    columns: Vec<RawColumn>,
    fingerprint: u64,
    pub(crate) details: Option<String>,
}

impl RawTable {
    /// The fingerprint only samples the columns, so it also takes a `checksum` of all bytes where there is
    /// one.
    pub(crate) fn new(columns: Vec<(String, RawColumn)>, checksum: u64) -> Result<Self> {
        if let Some([(first, one), (second, other)]) =
            columns.windows(2).find(|pair| pair[0].1.rows != pair[1].1.rows)
        {
            return Err(Error::data(format!(
                "{first:?} has {} rows but {second:?} has {}; read only columns that belong together",
                one.rows, other.rows
            )));
        }
        let fields = columns.iter().map(|(name, column)| Field::new(name, column.cell.data_type(), true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let add = |key: Key, (_, column): &(_, RawColumn)| column.blob.fingerprint().map(|one| key.with(one));
        let fingerprint = columns.iter().try_fold(Key::new(checksum), add)?.bits();
        Ok(Self {
            schema,
            columns: columns.into_iter().map(|(_, column)| column).collect(),
            fingerprint,
            details: None,
        })
    }
}

impl Fragment for RawTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        let bytes = columns
            .iter()
            .map(|&at| self.columns[at].rows * self.columns[at].cell.bytes().unwrap_or(0))
            .sum();
        // With no column, one row lets the manifest say which is missing.
        vec![RowGroup { rows: self.columns.first().map_or(1, |first| first.rows), bytes, divisible: true }]
    }

    fn read(&self, columns: &[usize], _: usize, rows: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        columns.iter().map(|&at| self.columns[at].read(&rows)).collect::<Result<Vec<_>>>().map(Decoded::from)
    }

    fn details(&self) -> Option<String> {
        self.details.clone()
    }
}
