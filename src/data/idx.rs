//! IDX files, as MNIST comes in: two zero bytes, a type, a count of dimensions, the dimensions
//! as big-endian 32-bit numbers, and then the values, big-endian too.
//!
//! An image file gives the column `image`, flattened, and the label file beside it `label`.

use std::fs::File;
use std::hash::Hasher;
use std::io::{BufReader, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, FixedSizeListArray, RecordBatch, make_array};
use arrow::buffer::MutableBuffer;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use flate2::bufread::MultiGzDecoder;
use twox_hash::XxHash3_64;

use super::table::{Cursor, Group, Pinned, Table};
use crate::{Error, Result};

pub(super) const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// The first values are what the fingerprint covers, with the shape.
const FINGERPRINTED_BYTES: u64 = 64 << 10;

pub(super) struct Idx {
    schema: SchemaRef,
    /// One for each column.
    arrays: Vec<StoredArray>,
    fingerprint: u64,
}

impl Idx {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let first = StoredArray::open(path)?;
        let mut columns = vec![(if first.width.is_some() { "image" } else { "label" }, first)];
        if let Some(beside) = label_file(path) {
            let labels = StoredArray::open(&beside)
                .map_err(|error| error.within(format!("its label file {beside:?}")))?;
            if labels.rows != columns[0].1.rows {
                return Err(Error::data(format!(
                    "holds {} images, but {beside:?} holds {} labels; put the matching file there",
                    columns[0].1.rows, labels.rows
                )));
            }
            columns.push(("label", labels));
        }
        let mut hasher = XxHash3_64::new();
        for (_, array) in &columns {
            let mut first = vec![0; (array.rows * array.row_bytes).min(FINGERPRINTED_BYTES) as usize];
            array.read_at(0, &mut first)?;
            hasher.write(&array.row_bytes.to_le_bytes());
            hasher.write(&first);
        }
        let fields = columns.iter().map(|(name, array)| Field::new(*name, array.data_type(), true));
        Ok(Self {
            schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())),
            arrays: columns.into_iter().map(|(_, array)| array).collect(),
            fingerprint: hasher.finish(),
        })
    }
}

impl Table for Idx {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn groups(&self, columns: &[usize]) -> Vec<Group> {
        let rows = self.arrays[0].rows;
        vec![Group { rows, bytes: columns.iter().map(|&at| rows * self.arrays[at].row_bytes).sum() }]
    }

    fn read(&self, columns: &[usize], _: usize, rows: Range<u64>, _: &mut Cursor) -> Result<RecordBatch> {
        let arrays: Result<_> = columns.iter().map(|&at| self.arrays[at].read(&rows)).collect();
        Ok(RecordBatch::try_new(Arc::new(self.schema.project(columns)?), arrays?)?)
    }
}

/// The label file beside an image file: `labels-idx1` for `images-idx3`, compressed or not.
pub(super) fn label_file(images: &Path) -> Option<PathBuf> {
    let name = images.file_name()?.to_str()?;
    let (before, after) = name.rsplit_once("images").filter(|(_, after)| after.contains("idx3"))?;
    let labels = format!("{before}labels{}", after.replacen("idx3", "idx1", 1));
    let otherwise = labels.strip_suffix(".gz").map_or_else(|| format!("{labels}.gz"), str::to_owned);
    [labels, otherwise].into_iter().map(|name| images.with_file_name(name)).find(|path| path.is_file())
}

/// The type of the values, if these four bytes open an IDX file.
pub(super) fn value_type(magic: &[u8]) -> Option<DataType> {
    match magic {
        [0, 0, 0x08, 1..=255] => Some(DataType::UInt8),
        [0, 0, 0x09, 1..=255] => Some(DataType::Int8),
        [0, 0, 0x0B, 1..=255] => Some(DataType::Int16),
        [0, 0, 0x0C, 1..=255] => Some(DataType::Int32),
        [0, 0, 0x0D, 1..=255] => Some(DataType::Float32),
        [0, 0, 0x0E, 1..=255] => Some(DataType::Float64),
        _ => None,
    }
}

struct StoredArray {
    storage: Storage,
    value_type: DataType,
    rows: u64,
    /// Values in a row, or `None` for one dimension.
    width: Option<i32>,
    row_bytes: u64,
}

enum Storage {
    Plain {
        file: Pinned,
        header_bytes: u64,
    },
    /// The values of a compressed file, unpacked once to a file with no name.
    Spilled(File),
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::data(format!("cannot be read as IDX ({cause}); replace the file or leave it out"))
}

impl StoredArray {
    fn open(path: &Path) -> Result<Self> {
        let (pinned, mut file) = Pinned::new(path)?;
        let mut magic = [0; 2];
        file.read_exact(&mut magic).map_err(damaged)?;
        file.rewind()?;
        let compressed = magic == GZIP_MAGIC;
        let file = BufReader::with_capacity(1 << 16, file);
        let mut stream: Box<dyn Read> =
            if compressed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };

        let (value_type, shape) = read_header(&mut stream)?;
        let width = shape[1..].iter().try_fold(1_i32, |all, &one| all.checked_mul(one.try_into().ok()?));
        let width =
            width.filter(|&width| width > 0).ok_or_else(|| damaged(format!("a shape of {shape:?}")))?;
        let rows = u64::from(shape[0]);
        let row_bytes = width as u64 * value_type.primitive_width().unwrap_or(1) as u64;
        let expected = rows.saturating_mul(row_bytes);

        let (storage, found) = if compressed {
            // One byte more shows a longer file, and makes the decoder check its checksum.
            spill(stream.take(expected.saturating_add(1)))?
        } else {
            let header_bytes = 4 + 4 * shape.len() as u64;
            let found = pinned.len().saturating_sub(header_bytes);
            (Storage::Plain { file: pinned, header_bytes }, found)
        };
        if found != expected {
            let found = if found > expected { "more".to_owned() } else { found.to_string() };
            return Err(damaged(format!("shape {shape:?} needs {expected} bytes, and it has {found}")));
        }
        Ok(Self { storage, value_type, rows, width: (shape.len() > 1).then_some(width), row_bytes })
    }

    fn item(&self) -> Arc<Field> {
        Arc::new(Field::new_list_field(self.value_type.clone(), true))
    }

    fn data_type(&self) -> DataType {
        self.width.map_or(self.value_type.clone(), |width| DataType::FixedSizeList(self.item(), width))
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        Ok(match &self.storage {
            Storage::Plain { file, header_bytes } => {
                file.reopen()?.read_exact_at(bytes, header_bytes + offset)
            }
            Storage::Spilled(file) => file.read_exact_at(bytes, offset),
        }?)
    }

    fn read(&self, rows: &Range<u64>) -> Result<ArrayRef> {
        let value_bytes = self.value_type.primitive_width().unwrap_or(1);
        let len = ((rows.end - rows.start) * self.row_bytes) as usize;
        let mut bytes = MutableBuffer::from_len_zeroed(len);
        self.read_at(rows.start * self.row_bytes, &mut bytes)?;
        if value_bytes > 1 && cfg!(target_endian = "little") {
            bytes.chunks_exact_mut(value_bytes).for_each(<[u8]>::reverse);
        }
        let values = ArrayData::builder(self.value_type.clone()).len(len / value_bytes);
        let values = make_array(values.add_buffer(bytes.into()).build()?);
        Ok(match self.width {
            Some(width) => Arc::new(FixedSizeListArray::try_new(self.item(), width, values, None)?),
            None => values,
        })
    }
}

fn read_header(stream: &mut impl Read) -> Result<(DataType, Vec<u32>)> {
    let mut word = || {
        let mut bytes = [0; 4];
        stream.read_exact(&mut bytes).map(|()| bytes).map_err(damaged)
    };
    let magic = word()?;
    let value_type = value_type(&magic).ok_or_else(|| {
        Error::data("is neither Parquet nor IDX; convert it to one of those or leave it out")
    })?;
    let shape: Result<_> = (0..magic[3]).map(|_| word().map(u32::from_be_bytes)).collect();
    Ok((value_type, shape?))
}

fn spill(mut values: impl Read) -> Result<(Storage, u64)> {
    let failed =
        |cause| Error::file("unpack it into", &std::env::temp_dir(), cause).within("TMPDIR is unusable");
    let mut file = tempfile::tempfile().map_err(failed)?;
    let (mut buffer, mut written) = (vec![0; 1 << 18], 0);
    loop {
        match values.read(&mut buffer).map_err(damaged)? {
            0 => return Ok((Storage::Spilled(file), written)),
            len => {
                file.write_all(&buffer[..len]).map_err(failed)?;
                written += len as u64;
            }
        }
    }
}
