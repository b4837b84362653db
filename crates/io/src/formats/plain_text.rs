//! Plain text, with a document for each file or for each line.
//!
//! A large file of one document has a row for each of its parts, so that it need not fit in memory.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringBuilder};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};

use super::common::{NOT_UTF8, Text, whole_lines};
use crate::Result;
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::options::ReadOptions;

/// The usual size of a block. It shapes the sample order, so it must not change.
const BLOCK_BYTES: usize = 1 << 20;

pub(super) struct PlainText {
    text: Text,
    schema: SchemaRef,
    by_line: bool,
    first_bad: Option<usize>,
    fingerprint: u64,
}

impl PlainText {
    pub(super) fn open(mut text: Text, by_line: bool, options: &ReadOptions) -> Result<Self> {
        let cut = |bytes: &[u8]| match by_line {
            true => Some(whole_lines(&bytes[..BLOCK_BYTES]))
                .filter(|&len| len > 0)
                .unwrap_or_else(|| whole_lines(bytes)),
            false => whole_words(&bytes[..BLOCK_BYTES]),
        };
        let mut first_bad = None;
        let fingerprint = text.scan(
            cut,
            |bytes| (rows(bytes, by_line).len() as u64, str::from_utf8(bytes).is_err()),
            |block, has_bad| {
                first_bad = first_bad.or(has_bad.then_some(block));
                Ok(())
            },
        )?;
        let column = options.document_column.as_deref().unwrap_or("text");
        let schema = Arc::new(Schema::new(vec![Field::new(column, DataType::Utf8, true)]));
        Ok(Self { text, schema, by_line, first_bad, fingerprint })
    }
}

/// Returns where to cut a document. Tokenizers split before a space between two words, so a cut there changes no token.
fn whole_words(bytes: &[u8]) -> usize {
    let between_words =
        |three: &[u8]| three[1] == b' ' && three[0].is_ascii_alphabetic() && three[2].is_ascii_alphabetic();
    let half = bytes.len() / 2;
    let tail = &bytes[half..];
    let cut = tail.windows(3).rposition(between_words).map(|at| at + 1);
    let cut = cut.or_else(|| tail.iter().rposition(u8::is_ascii_whitespace));
    let starts_character = |byte: &u8| byte & 0xc0 != 0x80;
    half + cut.or_else(|| tail.iter().rposition(starts_character)).unwrap_or(tail.len())
}

/// Returns where each row of a block is. A line has no line end, and a blank one is an empty row.
fn rows(bytes: &[u8], by_line: bool) -> Vec<Range<usize>> {
    if !by_line {
        return Vec::from_iter(Some(0..bytes.len()));
    }
    let mut lines = Vec::new();
    let mut start = 0;
    while start < bytes.len() {
        let end = memchr::memchr2(b'\n', b'\r', &bytes[start..]).map_or(bytes.len(), |at| start + at);
        lines.push(start..end);
        start = end + if bytes[end..].starts_with(b"\r\n") { 2 } else { 1 };
    }
    lines
}

impl Fragment for PlainText {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn row_groups(&self, _: &[usize]) -> Vec<RowGroup> {
        let group = |rows, bytes| RowGroup { rows, bytes, divisible: false };
        match &self.text.blocks[..] {
            [] if !self.by_line => vec![group(1, 0)],
            blocks => blocks.iter().map(|block| group(block.rows, block.stored_bytes())).collect(),
        }
    }

    fn read(&self, columns: &[usize], group: usize, _: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        let bytes = if self.text.blocks.is_empty() { Default::default() } else { self.text.read(group)? };
        let rows = rows(&bytes, self.by_line);
        let mut texts = StringBuilder::with_capacity(rows.len(), bytes.len());
        let mut decoded = Decoded::default();
        let mut line_at = None;
        for (row, range) in rows.into_iter().enumerate() {
            let text = str::from_utf8(&bytes[range.clone()]).inspect_err(|cause| {
                let line_at = line_at.get_or_insert_with(|| self.text.line_finder(group, &bytes));
                decoded
                    .bad
                    .insert(row, format!("line {} {NOT_UTF8}", line_at(range.start + cause.valid_up_to())));
            });
            texts.append_value(text.unwrap_or_default());
        }
        decoded.columns = vec![Arc::new(texts.finish()) as ArrayRef; columns.len()];
        Ok(decoded)
    }

    fn check(&self, _: &[usize]) -> Result<Option<usize>> {
        Ok(self.first_bad)
    }

    fn warnings(&self) -> Vec<String> {
        self.text.warnings()
    }

    fn is_one_document(&self) -> bool {
        !self.by_line
    }

    /// The system caches a local file, and there is nothing to decode.
    fn is_worth_caching(&self) -> bool {
        self.text.is_remote()
    }
}
