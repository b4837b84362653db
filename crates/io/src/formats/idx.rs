//! IDX files, as MNIST comes in: two zero bytes, a type, a count of dimensions, the dimensions
//! as big-endian 32-bit numbers, and then the values, big-endian too.
//!
//! An image file gives the column `image`, flattened, and the label file beside it `label`.

use arrow::datatypes::DataType;

use super::common::{Cell, RawColumn, RawTable};
use crate::errors::damaged;
use crate::listing::ListedFile;
use crate::storage::Blob;
use crate::{Error, Result};

pub(super) fn has_magic(head: &[u8]) -> bool {
    element(head).is_some()
}

fn element(head: &[u8]) -> Option<DataType> {
    match head {
        [0, 0, 0x08, 1..=255, ..] => Some(DataType::UInt8),
        [0, 0, 0x09, 1..=255, ..] => Some(DataType::Int8),
        [0, 0, 0x0B, 1..=255, ..] => Some(DataType::Int16),
        [0, 0, 0x0C, 1..=255, ..] => Some(DataType::Int32),
        [0, 0, 0x0D, 1..=255, ..] => Some(DataType::Float32),
        [0, 0, 0x0E, 1..=255, ..] => Some(DataType::Float64),
        _ => None,
    }
}

pub(super) fn open(blob: Blob, labels: Option<(&ListedFile, Blob)>) -> Result<RawTable> {
    let first = column(&blob)?;
    let mut columns = vec![(if first.cell.shape.is_empty() { "label" } else { "image" }.to_owned(), first)];
    if let Some((ListedFile { path, .. }, blob)) = &labels {
        let images = columns[0].1.rows;
        let labels = column(blob).map_err(|error| error.within(format!("its label file {path:?}")))?;
        if labels.rows != images {
            return Err(Error::data(format!(
                "holds {images} images, but {path:?} holds {} labels; put the matching file there",
                labels.rows
            )));
        }
        columns.push(("label".to_owned(), labels));
    }
    let mut table = RawTable::new(columns, 0)?;
    table.details = labels.is_none().then(|| "no file named with labels-idx1 is beside it".to_owned());
    Ok(table)
}

fn column(blob: &Blob) -> Result<RawColumn> {
    let head = blob.read_up_to(0, 1024)?;
    let element = element(&head).ok_or_else(|| damaged("IDX", "it begins otherwise"))?;
    let header =
        head.get(4..4 + 4 * usize::from(head[3])).ok_or_else(|| damaged("IDX", "its header is cut short"))?;
    let shape: Vec<_> = header.as_chunks().0.iter().map(|&len| u64::from(u32::from_be_bytes(len))).collect();
    let width = shape[1..].iter().copied().reduce(u64::saturating_mul);
    let cell = Cell {
        element_bytes: element.primitive_width().unwrap_or(1),
        element,
        big_endian: true,
        shape: Vec::from_iter(width),
    };
    let expected = shape[0] * cell.bytes().ok_or_else(|| damaged("IDX", format!("a shape of {shape:?}")))?;
    let blob = blob.slice(4 + header.len() as u64..blob.len())?;
    if blob.len() != expected {
        return Err(damaged(
            "IDX",
            format!("shape {shape:?} needs {expected} bytes, and it has {}", blob.len()),
        ));
    }
    Ok(RawColumn { blob, cell, rows: shape[0], offset: 0, fortran: false })
}
