//! Arrow IPC, as a file (Feather 2) or as a stream. Each record batch is a row group.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, Schema, SchemaRef};
use arrow::ipc::reader::{FileDecoder, StreamReader};
use arrow::ipc::writer::StreamWriter;
use arrow::ipc::{self, Block, MetadataVersion};

use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::limits::{DECODED_BYTES, RECORD_BYTES};
use crate::schema::children;
use crate::storage::{Blob, Spill};
use crate::{Error, Result};

pub(super) struct IpcFile {
    blob: Blob,
    spill: Arc<Spill>,
    schema: SchemaRef,
    fingerprint: u64,
    /// The dictionaries and the batches, in the order in which they apply.
    messages: Vec<Message>,
    /// The indices of the batches among the messages.
    batches: Vec<usize>,
    /// The number of different ids among the dictionaries.
    dictionaries: usize,
    /// The spilled blocks of each batch that has several, by row group and columns. Such a batch is decoded
    /// only once.
    split: Mutex<HashMap<(usize, Vec<usize>), SpilledBlocks>>,
}

type SpilledBlocks = Arc<OnceLock<Result<Vec<Blob>>>>;

struct Message {
    start: u64,
    header_bytes: u64,
    body_bytes: u64,
    header: Header,
}

enum Header {
    Schema(Schema),
    Dictionary {
        id: i64,
        is_delta: bool,
    },
    /// A record batch, with the length of each array in it, in depth-first order.
    Batch {
        rows: u64,
        nodes: Vec<u64>,
        is_compressed: bool,
    },
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    crate::errors::damaged("Arrow", cause)
}

fn too_large() -> Error {
    Error::data(format!("a batch unpacks to over {} GiB; write smaller batches", DECODED_BYTES >> 30))
}

fn read_schema(schema: ipc::Schema) -> Result<Schema> {
    if !schema.endianness().equals_to_target_endianness() {
        return Err(Error::data(
            "its numbers are in another byte order; read and write it again with pyarrow",
        ));
    }
    ipc::convert::try_fb_to_schema(schema).map_err(damaged)
}

fn count(value: i64) -> Result<u64> {
    u64::try_from(value).map_err(|_| damaged("a negative length"))
}

/// Parses the flatbuffer at the start of `bytes`, after its length and the marker before that.
fn parse(bytes: &[u8]) -> Result<ipc::Message<'_>> {
    let skipped = if bytes.starts_with(&[0xff; 4]) { 8 } else { 4 };
    ipc::root_as_message(bytes.get(skipped..).unwrap_or_default())
        .map_err(|cause| damaged(cause.to_string().trim()))
}

impl Message {
    /// Reads the header of the message at `start`. Returns `None` at the end of a stream.
    fn at(blob: &Blob, start: u64) -> Result<Option<Self>> {
        let mut head = blob.read_up_to(start, 4096)?;
        let header_bytes = match head[..] {
            [] | [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0, ..] | [0, 0, 0, 0, ..] => return Ok(None),
            [0xff, 0xff, 0xff, 0xff, a, b, c, d, ..] => 8 + u64::from(u32::from_le_bytes([a, b, c, d])),
            [a, b, c, d, ..] => 4 + u64::from(u32::from_le_bytes([a, b, c, d])),
            _ => return Err(damaged("it is cut short")),
        };
        if header_bytes > RECORD_BYTES {
            return Err(damaged(format!("a header of {header_bytes} bytes")));
        } else if header_bytes > head.len() as u64 {
            head = blob.read(start..start + header_bytes)?;
        }
        let message = parse(&head)?;
        let header = if let Some(schema) = message.header_as_schema() {
            Header::Schema(read_schema(schema)?)
        } else if let Some(dictionary) = message.header_as_dictionary_batch() {
            Header::Dictionary { id: dictionary.id(), is_delta: dictionary.isDelta() }
        } else {
            let batch =
                message.header_as_record_batch().ok_or_else(|| damaged("a message of an unknown kind"))?;
            let nodes = batch.nodes().into_iter().flatten().map(|node| count(node.length()));
            Header::Batch {
                rows: count(batch.length())?,
                nodes: nodes.collect::<Result<_>>()?,
                is_compressed: batch.compression().is_some(),
            }
        };
        let body_bytes = count(message.bodyLength())?;
        blob.slice(start..(start + header_bytes).saturating_add(body_bytes))?;
        Ok(Some(Self { start, header_bytes, body_bytes, header }))
    }

    fn end(&self) -> u64 {
        self.start + self.header_bytes + self.body_bytes
    }

    /// Reads the message, and checks the unpacked sizes that its compressed buffers begin with. The decoder
    /// would allocate those unchecked.
    fn load(&self, blob: &Blob, most_bytes: u64) -> Result<(Block, Buffer)> {
        let bytes = blob.read(self.start..self.end())?;
        let message = parse(&bytes)?;
        let body = &bytes[self.header_bytes as usize..];
        let batch = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data());
        let buffers = batch.filter(|batch| batch.compression().is_some()).and_then(|batch| batch.buffers());
        let sizes =
            buffers.into_iter().flatten().filter(|buffer| buffer.length() >= 8).filter_map(|buffer| {
                u64::try_from(i64::from_le_bytes(*body.get(buffer.offset() as usize..)?.first_chunk()?)).ok()
            });
        if sizes.fold(0, u64::saturating_add) > most_bytes {
            return Err(too_large());
        }
        Ok((Block::new(0, self.header_bytes as i32, self.body_bytes as i64), bytes.into()))
    }
}

impl IpcFile {
    pub(super) fn open(blob: Blob, spill: Arc<Spill>) -> Result<Self> {
        let (schema, messages) =
            if blob.read_up_to(0, 6)? == b"ARROW1"[..] { by_footer(&blob)? } else { by_scanning(&blob)? };
        let batches =
            (0..messages.len()).filter(|&at| matches!(messages[at].header, Header::Batch { .. })).collect();
        let ids = messages.iter().filter_map(|message| match message.header {
            Header::Dictionary { id, .. } => Some(id),
            _ => None,
        });
        Ok(Self {
            dictionaries: ids.collect::<HashSet<_>>().len(),
            fingerprint: blob.fingerprint()?,
            blob,
            spill,
            schema: Arc::new(schema),
            messages,
            batches,
            split: Mutex::default(),
        })
    }

    fn group(&self, columns: &[usize], group: usize) -> RowGroup {
        let Message { header: Header::Batch { rows, nodes, .. }, body_bytes, .. } =
            &self.messages[self.batches[group]]
        else {
            unreachable!("it is among the batches")
        };
        let mut nodes = nodes.iter();
        let mut bytes = 0_u64;
        let mut varies = false;
        for (at, field) in self.schema.fields().iter().enumerate() {
            let mut types = vec![field.data_type()];
            let wanted = columns.binary_search(&at).is_ok();
            while let Some(data_type) = types.pop() {
                let len = nodes.next().copied().filter(|_| wanted).unwrap_or(0);
                bytes =
                    bytes.saturating_add(len.saturating_mul(data_type.primitive_width().unwrap_or(4) as u64));
                varies |= wanted
                    && !data_type.is_nested()
                    && !data_type.is_primitive()
                    && *data_type != DataType::Boolean;
                types.extend(children(data_type).into_iter().rev());
            }
        }
        // The size of strings shows only in the body, which may be compressed.
        RowGroup { rows: *rows, bytes: bytes.max(if varies { *body_bytes } else { 0 }), divisible: true }
    }

    fn decode(&self, columns: &[usize], group: usize) -> Result<RecordBatch> {
        let mut decoder =
            FileDecoder::new(self.schema.clone(), MetadataVersion::V1).with_projection(columns.to_vec());
        // The limit counts all buffers, though those of the columns that are left out are not unpacked.
        let most_bytes =
            if columns.len() == self.schema.fields().len() { DECODED_BYTES } else { 4 * DECODED_BYTES };
        let mut dictionaries = Vec::new();
        let mut whole = HashSet::new();
        for message in self.messages[..self.batches[group]].iter().rev() {
            match message.header {
                _ if whole.len() == self.dictionaries => break,
                Header::Dictionary { id, is_delta } if !whole.contains(&id) => {
                    whole.extend((!is_delta).then_some(id));
                    dictionaries.push(message);
                }
                _ => {}
            }
        }
        for message in dictionaries.into_iter().rev() {
            let (block, bytes) = message.load(&self.blob, most_bytes)?;
            decoder.read_dictionary(&block, &bytes).map_err(damaged)?;
        }
        let (block, bytes) = self.messages[self.batches[group]].load(&self.blob, most_bytes)?;
        decoder
            .read_record_batch(&block, &bytes)
            .map_err(damaged)?
            .ok_or_else(|| damaged("a batch is missing"))
    }

    fn split(&self, columns: &[usize], group: usize, block_rows: usize) -> Result<Vec<Blob>> {
        let records = self.decode(columns, group)?;
        let keep = |start: usize| {
            let mut writer = StreamWriter::try_new(Vec::new(), records.schema_ref())?;
            writer.write(&records.slice(start, block_rows.min(records.num_rows() - start)))?;
            self.spill.keep(&writer.into_inner()?[..])
        };
        (0..records.num_rows()).step_by(block_rows).map(keep).collect()
    }
}

fn by_footer(blob: &Blob) -> Result<(Schema, Vec<Message>)> {
    let end = blob.len().saturating_sub(10);
    let [a, b, c, d, b'A', b'R', b'R', b'O', b'W', b'1'] = blob.read(end..blob.len())?[..] else {
        return Err(damaged("it is cut short"));
    };
    let bytes =
        blob.read(end.saturating_sub(u64::from(u32::from_le_bytes([a, b, c, d])).min(RECORD_BYTES))..end)?;
    let footer = ipc::root_as_footer(&bytes).map_err(|cause| damaged(cause.to_string().trim()))?;
    let schema = read_schema(footer.schema().ok_or_else(|| damaged("it has no schema"))?)?;
    let blocks = footer.dictionaries().into_iter().chain(footer.recordBatches()).flatten();
    let messages = blocks
        .map(|block| Message::at(blob, count(block.offset())?)?.ok_or_else(|| damaged("a batch is missing")));
    Ok((schema, messages.collect::<Result<_>>()?))
}

fn by_scanning(blob: &Blob) -> Result<(Schema, Vec<Message>)> {
    let mut messages = Vec::<Message>::new();
    while let Some(message) = Message::at(blob, messages.last().map_or(0, Message::end))? {
        messages.push(message);
    }
    match messages.first() {
        Some(_) if blob.len() - messages.last().map_or(0, Message::end) > 8 => {
            Err(damaged("more follows the end of its stream"))
        }
        Some(Message { header: Header::Schema(schema), .. }) => Ok((schema.clone(), messages)),
        _ => Err(damaged("it has no schema")),
    }
}

impl Fragment for IpcFile {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        (0..self.batches.len()).map(|group| self.group(columns, group)).collect()
    }

    fn check(&self, columns: &[usize]) -> Result<Option<usize>> {
        let is_too_large = |(group, &at): (usize, &usize)| {
            matches!(self.messages[at].header, Header::Batch { is_compressed: true, .. })
                && self.group(columns, group).bytes > DECODED_BYTES
        };
        if self.batches.iter().enumerate().any(is_too_large) { Err(too_large()) } else { Ok(None) }
    }

    fn read(&self, columns: &[usize], group: usize, rows: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        let size = self.group(columns, group);
        if columns.is_empty() {
            return Ok(Decoded::default());
        } else if size.block_rows() == size.rows {
            return Ok(self.decode(columns, group)?.into_parts().1.into());
        }
        let split = self.split.lock().unwrap().entry((group, columns.to_vec())).or_default().clone();
        let blocks = split
            .get_or_init(|| self.split(columns, group, size.block_rows() as usize))
            .as_ref()
            .map_err(Error::clone)?;
        let block = &blocks[(rows.start / size.block_rows()) as usize];
        let records = StreamReader::try_new(block.stream(), None)?.next().expect("one batch was written")?;
        Ok(records.into_parts().1.into())
    }
}
