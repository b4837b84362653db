//! Avro container files: a header, and then blocks that each have a count of rows, a size and a sync marker.

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use arrow_avro::compression::CompressionCodec;
use arrow_avro::reader::{ReaderBuilder, read_header_info};
use bytes::Bytes;

use crate::Result;
use crate::errors::damaged;
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::limits::RECORD_BYTES;
use crate::schema::usual_bytes;
use crate::storage::Blob;

/// Avro's blocks are joined until they have this size. It shapes the sample order, so it must not change.
const GROUP_BYTES: u64 = 1 << 20;
const SYNC_BYTES: usize = 16;

pub(super) struct AvroFile {
    blob: Blob,
    header: Bytes,
    schema: SchemaRef,
    /// The bytes and the row count of each row group.
    groups: Vec<(Range<u64>, u64)>,
    fingerprint: u64,
}

fn broken(cause: impl std::fmt::Display) -> crate::Error {
    damaged("Avro", cause)
}

/// Reads a zigzag number, which must not be negative.
fn count(input: &mut impl Read) -> Result<u64> {
    let mut bits = 0;
    for shift in (0..63).step_by(7) {
        let mut byte = [0];
        input.read_exact(&mut byte).map_err(|_| broken("it is cut short"))?;
        bits |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 && bits % 2 == 0 {
            return Ok(bits / 2);
        }
    }
    Err(broken("a block has no valid size"))
}

impl AvroFile {
    pub(super) fn open(blob: Blob) -> Result<Self> {
        let info = read_header_info(blob.stream()).map_err(broken)?;
        if matches!(info.compression(), Ok(Some(CompressionCodec::Xz))) {
            return Err(crate::Error::data(
                "is Avro compressed with xz, which cannot be read; write it with zstd, Snappy or deflate",
            ));
        }
        let header = blob.read(0..info.header_len())?;
        let schema = ReaderBuilder::new().build(&header[..]).map_err(broken)?.schema();
        let mut input = blob.stream();
        let mut groups = Vec::<(Range<u64>, u64)>::new();
        let mut start = input.seek(SeekFrom::Start(info.header_len()))?;
        while start < blob.len() {
            let rows = count(&mut input)?;
            let len = count(&mut input)?;
            let mut sync = [0; SYNC_BYTES];
            let is_whole = rows.max(len) <= RECORD_BYTES
                && input.seek_relative(len as i64).and_then(|()| input.read_exact(&mut sync)).is_ok();
            if !is_whole || sync != info.sync() {
                return Err(broken(format!("the block at byte {start} is cut short or damaged")));
            }
            let end = input.stream_position()?;
            match groups.last_mut().filter(|(bytes, _)| bytes.end - bytes.start < GROUP_BYTES) {
                Some((bytes, earlier)) => (bytes.end, *earlier) = (end, *earlier + rows),
                None => groups.push((start..end, rows)),
            }
            start = end;
        }
        Ok(Self { fingerprint: blob.fingerprint()?, blob, header, schema, groups })
    }

    /// Decodes one block, of which `block` has all but the count.
    ///
    /// arrow-avro loops for ever if a block has bytes after its last row. So it is told of a second batch of rows,
    /// which it tries to read only if there are such bytes.
    fn decode(&self, columns: &[usize], rows: u64, block: &[u8]) -> Result<Option<RecordBatch>> {
        let batch_rows = rows.max(1);
        let mut count = Vec::new();
        prost::encoding::encode_varint(2 * (rows + batch_rows), &mut count);
        let builder =
            ReaderBuilder::new().with_projection(columns.to_vec()).with_batch_size(batch_rows as usize);
        let mut reader = builder.build(self.header.chain(&count[..]).chain(block)).map_err(broken)?;
        let batch = reader.next().transpose().map_err(broken)?;
        if batch.as_ref().map_or(0, RecordBatch::num_rows) as u64 != rows || reader.next().is_some() {
            return Err(broken("a block has another number of rows than it states"));
        }
        Ok(batch)
    }
}

impl Fragment for AvroFile {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        let row_bytes: u64 = columns.iter().map(|&at| usual_bytes(self.schema.field(at).data_type())).sum();
        let group = |(bytes, rows): &(Range<u64>, u64)| RowGroup {
            rows: *rows,
            bytes: (rows * row_bytes).max(bytes.end - bytes.start),
            divisible: false,
        };
        self.groups.iter().map(group).collect()
    }

    fn read(&self, columns: &[usize], group: usize, _: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        if columns.is_empty() {
            return Ok(Decoded::default());
        }
        let bytes = self.blob.read(self.groups[group].0.clone())?;
        let mut rest = &bytes[..];
        let mut batches = Vec::new();
        while !rest.is_empty() {
            let rows = count(&mut rest)?;
            let from_size = rest;
            let len = count(&mut rest)? as usize + SYNC_BYTES;
            rest = rest.get(len..).ok_or_else(|| broken("it is cut short"))?;
            batches.extend(self.decode(columns, rows, &from_size[..from_size.len() - rest.len()])?);
        }
        Ok(concat_batches(&self.schema.project(columns)?.into(), &batches)?.into_parts().1.into())
    }
}
