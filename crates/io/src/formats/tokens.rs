//! A file of little-endian token ids, as nanoGPT writes them, or with llm.c's header.
//!
//! It is one document, with a row for each of its parts.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, ListArray, make_array};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};

use crate::errors::damaged;
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::options::ReadOptions;
use crate::storage::Blob;
use crate::{Error, Result};

/// The size of a part. It shapes the sample order, so it must not change.
const PART_BYTES: u64 = 1 << 20;
/// llm.c's header is 256 numbers of 32 bits. It begins with a magic number, a version and the count of tokens.
const HEADER_BYTES: u64 = 1024;
/// Each magic number of that header, with the bytes in a token.
const HEADERS: [(u32, u64); 2] = [(20_240_520, 2), (20_240_801, 4)];
const SAMPLE_BYTES: u64 = 1024;
/// Real 32-bit tokens stay below this. Two 16-bit tokens that are read as one stay below it only if the second is under 8,
/// which tells the two widths apart.
const LARGEST_VOCABULARY: u32 = 1 << 19;

pub(super) struct TokenFile {
    tokens: Blob,
    item: DataType,
    schema: SchemaRef,
    fingerprint: u64,
    /// Whether its first 16-bit tokens look like the halves of 32-bit ones.
    looks_wider: bool,
}

impl TokenFile {
    /// `width` is the bytes in a token, unless the file has a header.
    pub(super) fn open(file: Blob, width: u64, options: &ReadOptions) -> Result<Self> {
        let head = file.read_up_to(0, 12)?;
        let head: Vec<_> = head.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        let (tokens, width) = match (&head[..], HEADERS.iter().find(|(magic, _)| head.first() == Some(magic)))
        {
            (&[_, _, count], Some(&(_, width))) if file.len() != HEADER_BYTES + u64::from(count) * width => {
                return Err(damaged(
                    "llm.c",
                    format!("its header counts {count} tokens, in {} bytes", file.len()),
                ));
            }
            (&[_, _, _], Some(&(_, width))) => (file.slice(HEADER_BYTES..file.len())?, width),
            _ => (file, width),
        };
        if tokens.len() % width != 0 {
            return Err(Error::data(format!(
                "its {} bytes are no whole number of {}-bit tokens; write it again, or give another --format",
                tokens.len(),
                8 * width
            )));
        }
        let item = if width == 2 { DataType::UInt16 } else { DataType::UInt32 };
        let column = options.document_column.as_deref().unwrap_or("input_ids");
        let schema =
            Arc::new(Schema::new(vec![Field::new(column, DataType::new_list(item.clone(), true), true)]));
        let sample = tokens.read_up_to(0, SAMPLE_BYTES)?;
        let words = || sample.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        let looks_wider = width == 2
            && sample.len() as u64 == SAMPLE_BYTES
            && words().all(|word| word < LARGEST_VOCABULARY)
            && words().any(|word| word & 0xffff >= 8);
        Ok(Self { fingerprint: tokens.fingerprint()?, tokens, item, schema, looks_wider })
    }

    fn width(&self) -> usize {
        self.item.primitive_width().expect("tokens are numbers")
    }
}

impl Fragment for TokenFile {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn row_groups(&self, _: &[usize]) -> Vec<RowGroup> {
        let len = self.tokens.len();
        let part = |start| RowGroup { rows: 1, bytes: PART_BYTES.min(len - start), divisible: false };
        (0..len).step_by(PART_BYTES as usize).map(part).collect()
    }

    fn read(&self, columns: &[usize], group: usize, _: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        let bytes = self.tokens.read_up_to(group as u64 * PART_BYTES, PART_BYTES)?;
        let count = bytes.len() / self.width();
        let tokens = ArrayData::builder(self.item.clone()).len(count).add_buffer(Buffer::from(bytes));
        let item = Arc::new(Field::new_list_field(self.item.clone(), true));
        let tokens = make_array(tokens.align_buffers(true).build()?);
        let list: ArrayRef =
            Arc::new(ListArray::try_new(item, OffsetBuffer::from_lengths([count]), tokens, None)?);
        Ok(vec![list; columns.len()].into())
    }

    fn warnings(&self) -> Vec<String> {
        let warning = "it is read as 16-bit tokens, and every second one is near 0; if they have 32 bits, give --format tokens32";
        Vec::from_iter(self.looks_wider.then(|| warning.to_owned()))
    }

    fn details(&self) -> Option<String> {
        Some(format!("{} bits in a token", 8 * self.width()))
    }

    fn is_one_document(&self) -> bool {
        true
    }

    /// The system caches a local file, and there is nothing to decode.
    fn is_worth_caching(&self) -> bool {
        self.tokens.is_remote()
    }
}
