//! NumPy's arrays: an npy file or an npz member is a column, with the rows in its first dimension.
//! Each field of a structured array is a column too. Nothing is ever unpickled.

use std::io::Read;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, TimeUnit};
use epochflow_core::order::Key;
use npyz::{DType, Endianness, NpyHeader, Order, TimeUnits, TypeChar};

use super::common::{Cell, RawColumn, RawTable};
use crate::columns;
use crate::errors::damaged;
use crate::limits::RECORD_BYTES;
use crate::listing::{ListedFile, npy_column};
use crate::options::ReadOptions;
use crate::storage::{Blob, Member, Spill, open_zip};
use crate::{Error, Result};

pub(super) const NPY_MAGIC: &[u8] = b"\x93NUMPY";
const HEADER_BYTES: u64 = 1 << 20;
/// The header's parser takes time that doubles with each level of brackets.
const HEADER_NESTING: usize = 6;

pub(super) fn open_files(
    files: Vec<(&ListedFile, Blob)>,
    options: &ReadOptions,
    spill: &Spill,
) -> Result<RawTable> {
    let name = |file: &ListedFile| {
        Some(npy_column(file.name())).filter(|name| !name.is_empty()).unwrap_or("values").to_owned()
    };
    table(files.into_iter().map(|(file, blob)| (name(file), move || Ok(blob))).collect(), 0, options, spill)
}

pub(super) fn open_archive(members: Vec<Member>, options: &ReadOptions, spill: &Spill) -> Result<RawTable> {
    let checksum = members.iter().fold(Key::new(0), |key, member| key.with(member.checksum.into())).bits();
    let arrays = members
        .into_iter()
        .map(|member| (member.name.trim_end_matches(".npy").to_owned(), move || member.content(spill)));
    table(arrays.collect(), checksum, options, spill)
}

/// Makes a table of some arrays. Of several, only the wanted ones are opened: the others may be pickles, or
/// have other rows.
fn table(
    arrays: Vec<(String, impl FnOnce() -> Result<Blob>)>,
    checksum: u64,
    options: &ReadOptions,
    spill: &Spill,
) -> Result<RawTable> {
    let names: Vec<_> = arrays.iter().map(|(name, _)| name.clone()).collect();
    let mut columns = Vec::new();
    for (name, content) in arrays {
        if names.len() == 1
            || options.columns.as_ref().is_none_or(|wanted| columns::NameSet::new(wanted).contains(&name))
        {
            columns.extend(
                content()
                    .and_then(|blob| array(&name, blob, spill))
                    .map_err(|error| error.within(format!("the array {name:?}")))?,
            );
        }
    }
    let mut table = RawTable::new(columns, checksum)?;
    table.details = Some(format!("its arrays are {names:?}"));
    Ok(table)
}

fn array(name: &str, blob: Blob, spill: &Spill) -> Result<Vec<(String, RawColumn)>> {
    let len = header_len(&blob.read_up_to(0, 12)?)?;
    let header = header(&blob.read(0..len)?)?;
    let [rows, shape @ ..] = header.shape() else {
        return Err(Error::data("is one value, with no rows; leave it out"));
    };
    let fortran = header.order() == Order::Fortran && !shape.is_empty();
    let fields = match header.dtype() {
        DType::Record(fields) if shape.is_empty() => {
            fields.into_iter().map(|field| (field.name, field.dtype)).collect()
        }
        other => vec![(name.to_owned(), other)],
    };

    let mut cells = Vec::new();
    let mut stride = 0;
    for (name, dtype) in fields {
        // A field with no name is padding.
        if name.is_empty() {
            stride += dtype.num_bytes().unwrap_or(0) as u64 % RECORD_BYTES;
            continue;
        }
        let cell = cell(&dtype, shape.to_vec())?;
        let bytes = cell.bytes().ok_or_else(|| damaged("npy", format!("a shape of {:?}", header.shape())))?;
        cells.push((name, cell, stride));
        stride += bytes;
    }
    let mut blob = blob.slice(len..blob.len())?;
    if rows.checked_mul(stride) != Some(blob.len()) {
        return Err(damaged(
            "npy",
            format!("{rows} rows of {stride} bytes are not its {} bytes", blob.len()),
        ));
    }
    // Each element of a row would cost a request.
    if fortran && blob.is_remote() {
        blob = spill.keep(blob.stream())?;
    }
    Ok(cells
        .into_iter()
        .map(|(name, cell, offset)| {
            (name, RawColumn { blob: blob.clone(), cell, rows: *rows, offset, fortran })
        })
        .collect())
}

/// Returns the header's length, counting the magic and the length field.
fn header_len(head: &[u8]) -> Result<u64> {
    let len = match head.strip_prefix(NPY_MAGIC) {
        Some(&[1, _, low, high, ..]) => 10 + u64::from(u16::from_le_bytes([low, high])),
        Some(&[2 | 3, _, a, b, c, d, ..]) => 12 + u64::from(u32::from_le_bytes([a, b, c, d])),
        _ => return Err(damaged("npy", "it begins otherwise")),
    };
    if len > HEADER_BYTES { Err(damaged("npy", format!("a header of {len} bytes"))) } else { Ok(len) }
}

fn header(bytes: &[u8]) -> Result<NpyHeader> {
    let mut depths = bytes.iter().skip(10).scan(0_usize, |depth, byte| {
        *depth =
            (*depth + usize::from(b"([{".contains(byte))).saturating_sub(usize::from(b")]}".contains(byte)));
        Some(*depth)
    });
    if depths.any(|depth| depth > HEADER_NESTING) {
        return Err(damaged("npy", "its header is nested too deeply"));
    }
    epochflow_core::panics::catch(|| Ok(NpyHeader::from_reader(bytes)?))
        .map_err(|cause| damaged("npy", cause))
}

fn cell(dtype: &DType, mut shape: Vec<u64>) -> Result<Cell> {
    let unusable =
        |what: &str| Error::data(format!("holds {what}; save it as numbers or strings, or leave it out"));
    let plain = match dtype {
        DType::Plain(plain) => plain,
        DType::Array(len, item) => {
            shape.push(*len);
            return cell(item, shape);
        }
        DType::Record(_) => return Err(unusable("nested records")),
    };
    let time = |unit| DataType::Timestamp(unit, None);
    let element = match (plain.type_char(), plain.size_field(), plain.time_units()) {
        (TypeChar::Bool, ..) => DataType::Boolean,
        (TypeChar::Int, 1, _) => DataType::Int8,
        (TypeChar::Int, 2, _) => DataType::Int16,
        (TypeChar::Int, 4, _) => DataType::Int32,
        (TypeChar::Int, 8, _) => DataType::Int64,
        (TypeChar::Uint, 1, _) => DataType::UInt8,
        (TypeChar::Uint, 2, _) => DataType::UInt16,
        (TypeChar::Uint, 4, _) => DataType::UInt32,
        (TypeChar::Uint, 8, _) => DataType::UInt64,
        (TypeChar::Float, 2, _) => DataType::Float16,
        (TypeChar::Float, 4, _) => DataType::Float32,
        (TypeChar::Float, 8, _) => DataType::Float64,
        (TypeChar::UnicodeStr, ..) => DataType::Utf8,
        (TypeChar::ByteStr, ..) => DataType::Binary,
        (TypeChar::DateTime, _, Some(TimeUnits::Day)) => DataType::Date32,
        (TypeChar::DateTime, _, Some(TimeUnits::Second)) => time(TimeUnit::Second),
        (TypeChar::DateTime, _, Some(TimeUnits::Millisecond)) => time(TimeUnit::Millisecond),
        (TypeChar::DateTime, _, Some(TimeUnits::Microsecond)) => time(TimeUnit::Microsecond),
        (TypeChar::DateTime, _, Some(TimeUnits::Nanosecond)) => time(TimeUnit::Nanosecond),
        (TypeChar::Object, ..) => return Err(unusable("pickled Python objects, which are never loaded")),
        _ => return Err(unusable(&format!("the type {plain}"))),
    };
    Ok(Cell {
        element,
        element_bytes: plain.num_bytes().unwrap_or(0),
        big_endian: plain.endianness() == Endianness::Big,
        shape,
    })
}

/// Arrays that are each a value of a binary column, as Petastorm writes them.
#[derive(Default)]
pub struct NpyCells {
    /// The last header, which the next value most likely has too, and whether it has Fortran's order.
    known: Option<(Vec<u8>, Cell, bool)>,
    /// The type and shape of the first value.
    common: Option<Cell>,
    values: Vec<u8>,
}

impl NpyCells {
    /// Whether `value` is an npy file, or an npz with one member.
    pub fn recognises(value: &[u8]) -> bool {
        value.starts_with(NPY_MAGIC)
            || (value.starts_with(b"PK\x03\x04") && value.get(30..37) == Some(b"arr.npy"))
    }

    /// Returns the number of elements in `value`.
    pub fn width(&mut self, value: &[u8]) -> Result<usize> {
        self.parse(value, |cell, _, values| Ok(values.len() / cell.element_bytes))?
    }

    /// Appends a value. All values must have one type and shape.
    pub fn push(&mut self, value: &[u8]) -> Result<()> {
        let mut common = self.common.take();
        let mut all = std::mem::take(&mut self.values);
        self.parse(value, |cell, fortran, values| {
            let first = common.get_or_insert_with(|| cell.clone());
            if first != cell {
                return Err(Error::data(format!(
                    "holds {} {:?} beside {} {:?}; give all rows one type and shape",
                    cell.element, cell.shape, first.element, first.shape
                )));
            }
            match fortran {
                true => {
                    all.extend(cell.fortran_indices().into_iter().flat_map(|index| {
                        &values[index as usize * cell.element_bytes..][..cell.element_bytes]
                    }))
                }
                false => all.extend_from_slice(values),
            }
            Ok(())
        })??;
        self.common = common;
        self.values = all;
        Ok(())
    }

    pub fn finish(self) -> Result<ArrayRef> {
        self.common.expect("a value was pushed").decode(self.values.into())
    }

    fn parse<T>(&mut self, value: &[u8], take: impl FnOnce(&Cell, bool, &[u8]) -> T) -> Result<T> {
        let mut unpacked = Vec::new();
        if value.starts_with(b"PK") {
            let mut archive = open_zip(std::io::Cursor::new(value)).map_err(|cause| damaged("npz", cause))?;
            let member = archive.by_index(0).map_err(|cause| damaged("npz", cause))?;
            member.take(RECORD_BYTES).read_to_end(&mut unpacked).map_err(|cause| damaged("npz", cause))?;
        }
        let value = if unpacked.is_empty() { value } else { &unpacked };
        let (bytes, cell, fortran) = match self.known.take().filter(|(known, ..)| value.starts_with(known)) {
            Some(known) => known,
            None => {
                let bytes = value
                    .get(..header_len(value)? as usize)
                    .ok_or_else(|| damaged("npy", "it is cut short"))?;
                let header = header(bytes)?;
                (
                    bytes.to_vec(),
                    cell(&header.dtype(), header.shape().to_vec())?,
                    header.order() == Order::Fortran,
                )
            }
        };
        let values = &value[bytes.len()..];
        if cell.bytes() != Some(values.len() as u64) {
            return Err(damaged("npy", format!("a shape of {:?} in {} bytes", cell.shape, values.len())));
        }
        let taken = take(&cell, fortran, values);
        self.known = Some((bytes, cell, fortran));
        Ok(taken)
    }
}
