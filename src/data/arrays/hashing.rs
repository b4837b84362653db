//! Hashes of rows, which do not depend on how the rows are cut into arrays. Checkpoints hold them, so they must not change.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;
use twox_hash::XxHash3_64;

use crate::Result;

/// These bytes stand for a null. No length is that large.
const NULL: &[u8] = b"\xFFnull\xFF\xFF\xFF";

/// Returns a hash for each of `rows`, of its values in all `columns`.
pub(in crate::data) fn hash_rows(columns: &[ArrayRef], rows: Range<usize>) -> Result<Vec<u64>> {
    let mut bytes = Vec::new();
    let hash = |row| {
        bytes.clear();
        columns.iter().try_for_each(|column| write_row(column, row, &mut bytes))?;
        Ok(XxHash3_64::oneshot(&bytes))
    };
    rows.map(hash).collect()
}

fn write_row(array: &dyn Array, row: usize, bytes: &mut Vec<u8>) -> Result<()> {
    match array.data_type() {
        _ if array.is_null(row) => bytes.extend_from_slice(NULL),
        DataType::Utf8 => write_text(array.as_string::<i32>().value(row).as_bytes(), bytes),
        DataType::Binary => write_text(array.as_binary::<i32>().value(row), bytes),
        DataType::List(_) => write_list(&array.as_list::<i32>().value(row), bytes)?,
        DataType::LargeList(_) => write_list(&array.as_list::<i64>().value(row), bytes)?,
        DataType::FixedSizeList(..) => write_list(&array.as_fixed_size_list().value(row), bytes)?,
        DataType::Struct(_) => {
            array.as_struct().columns().iter().try_for_each(|field| write_row(field, row, bytes))?;
        }
        other => match other.primitive_width() {
            Some(width) => write_numbers(array, row..row + 1, width, bytes),
            None => write_text(array_value_to_string(array, row)?.as_bytes(), bytes),
        },
    }
    Ok(())
}

fn write_text(text: &[u8], bytes: &mut Vec<u8>) {
    bytes.extend((text.len() as u64).to_le_bytes());
    bytes.extend_from_slice(text);
}

fn write_list(items: &dyn Array, bytes: &mut Vec<u8>) -> Result<()> {
    bytes.extend((items.len() as u64).to_le_bytes());
    match items.data_type().primitive_width().filter(|_| items.null_count() == 0) {
        Some(width) => write_numbers(items, 0..items.len(), width, bytes),
        None => (0..items.len()).try_for_each(|item| write_row(items, item, bytes))?,
    }
    Ok(())
}

fn write_numbers(array: &dyn Array, rows: Range<usize>, width: usize, bytes: &mut Vec<u8>) {
    let data = array.to_data();
    bytes.extend_from_slice(&data.buffers()[0][(data.offset() + rows.start) * width..][..rows.len() * width]);
}
