//! What CSV and JSON Lines share: their encoding, and their lines.

use std::borrow::Cow;

use std::ops::Range;

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use memchr::memchr_iter;

use unicode_normalization::{UnicodeNormalization, is_nfc};

use crate::data::storage::{Blob, Spill};
use crate::{Error, Result};

/// A file of text, as UTF-8 or Windows-1252, without a byte order mark.
pub(super) struct Text {
    pub(super) blob: Blob,
    pub(super) sample: Bytes,
    /// It was transcoded, or declared as UTF-8.
    certain: bool,
    has_unicode: bool,
    has_other_bytes: bool,
    lines: u64,
    pub(super) chunks: Vec<Chunk>,
}

pub(super) struct Chunk {
    range: Range<u64>,
    /// Counted from 1.
    first_line: u64,
    pub(super) rows: u64,
}

/// What is counted in any chunk of text.
pub(super) struct Tally {
    lines: u64,
    has_unicode: bool,
    has_other_bytes: bool,
}

impl Tally {
    pub(super) fn of(bytes: &[u8]) -> Self {
        let runs = || bytes.utf8_chunks();
        let (has_unicode, has_other_bytes) = match std::str::from_utf8(bytes) {
            Ok(_) => (!bytes.is_ascii(), false),
            // A few pairs of Windows-1252 letters happen to be UTF-8.
            Err(_) => {
                let unicode: usize =
                    runs().map(|run| run.valid().chars().filter(|one| !one.is_ascii()).count()).sum();
                let mostly_unicode = unicode >= runs().filter(|run| !run.invalid().is_empty()).count();
                (mostly_unicode, true)
            }
        };
        Self { lines: count_lines(bytes), has_unicode, has_other_bytes }
    }
}

impl Text {
    pub(super) fn new(blob: Blob, label: Option<&str>, spill: &Spill) -> Result<Self> {
        let unknown = |label: &str| {
            Error::settings(format!(
                "{label:?} is no encoding; give one such as utf-8, windows-1251 or shift_jis"
            ))
        };
        let given = label
            .map(|label| Encoding::for_label(label.as_bytes()).ok_or_else(|| unknown(label)))
            .transpose()?;
        let head = blob.read_up_to(0, 256)?;
        let zeros = |first: usize| {
            4 * head.iter().skip(first).step_by(2).filter(|&&byte| byte == 0).count() / head.len().max(1)
        };
        let guessed = match (zeros(0), zeros(1)) {
            (0, 1..) => Some(UTF_16LE),
            (1.., 0) => Some(UTF_16BE),
            _ => None,
        };
        let (encoding, mark) =
            Encoding::for_bom(&head).map_or((given.or(guessed), 0), |(encoding, len)| (Some(encoding), len));
        let mut blob = blob.slice(mark as u64..blob.len())?;
        if encoding.is_some_and(|encoding| encoding != UTF_8) {
            blob = spill.keep(DecodeReaderBytesBuilder::new().encoding(encoding).build(blob.stream()))?;
        }
        let sample = blob.read_up_to(0, 256 << 10)?;
        Ok(Self {
            blob,
            sample,
            certain: encoding.is_some(),
            has_unicode: false,
            has_other_bytes: false,
            lines: 0,
            chunks: Vec::new(),
        })
    }

    pub(super) fn is_binary(&self) -> bool {
        let head = &self.sample[..self.sample.len().min(4096)];
        head.iter().filter(|&&byte| byte < 9 || (14..27).contains(&byte)).count() > 2 + head.len() / 50
    }

    /// It begins with an object, perhaps in an array.
    pub(super) fn is_json(&self) -> bool {
        let start = self.sample.trim_ascii_start();
        start.strip_prefix(b"[").unwrap_or(start).trim_ascii_start().starts_with(b"{")
    }

    pub(super) fn first_character(&self) -> Option<u8> {
        self.sample.trim_ascii_start().first().copied()
    }

    /// Leaves out what stands above the rows. It must be within the sample.
    pub(super) fn skip(&mut self, len: usize) -> Result<()> {
        self.add_tally(Tally::of(&self.sample[..len]));
        self.blob = self.blob.slice(len as u64..self.blob.len())?;
        Ok(())
    }

    pub(super) fn add_chunk(&mut self, range: Range<u64>, rows: u64, tally: Tally) {
        self.chunks.push(Chunk { range, first_line: self.lines + 1, rows });
        self.add_tally(tally);
    }

    fn add_tally(&mut self, tally: Tally) {
        self.lines += tally.lines;
        self.has_unicode |= tally.has_unicode;
        self.has_other_bytes |= tally.has_other_bytes;
    }

    pub(super) fn read(&self, chunk: usize) -> Result<Bytes> {
        self.blob.read(self.chunks[chunk].range.clone())
    }

    pub(super) fn chunk_bytes(&self, chunk: usize) -> u64 {
        self.chunks[chunk].range.end - self.chunks[chunk].range.start
    }

    /// Gives the line of each of some rising offsets in a chunk's `bytes`.
    pub(super) fn line_finder<'a>(
        &self,
        chunk: usize,
        bytes: &'a [u8],
    ) -> impl FnMut(usize) -> u64 + use<'a> {
        let (mut passed, mut line) = (0, self.chunks[chunk].first_line);
        move |offset| {
            line += count_lines(&bytes[std::mem::replace(&mut passed, offset)..offset]);
            line
        }
    }

    fn is_windows_1252(&self) -> bool {
        !self.certain && self.has_other_bytes && !self.has_unicode
    }

    /// `None` if the bytes are not in the file's encoding.
    pub(super) fn decode<'a>(&self, bytes: &'a [u8]) -> Option<Cow<'a, str>> {
        match self.is_windows_1252() {
            true => Some(WINDOWS_1252.decode_without_bom_handling(bytes).0),
            false => std::str::from_utf8(bytes).ok().map(Cow::Borrowed),
        }
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let guess = "is not UTF-8, so it is read as Windows-1252; --encoding names another";
        Vec::from_iter(self.is_windows_1252().then(|| guess.to_owned()))
    }
}

pub(super) const NOT_UTF8: &str = "is not UTF-8 like the rest of the file; mend it, or give --encoding";

/// One spelling for each accented letter, so that equal words are equal.
pub(super) fn composed(text: &str) -> Cow<'_, str> {
    if text.is_ascii() || is_nfc(text) { text.into() } else { text.nfc().collect() }
}

/// The line ends: LF, CRLF or CR.
pub(super) fn count_lines(bytes: &[u8]) -> u64 {
    let alone = memchr_iter(b'\r', bytes).filter(|at| bytes.get(at + 1) != Some(&b'\n'));
    (memchr_iter(b'\n', bytes).count() + alone.count()) as u64
}

/// The length of the whole lines. A CR at the very end may have its LF still to come.
pub(super) fn whole_lines(bytes: &[u8]) -> usize {
    memchr::memrchr2(b'\n', b'\r', bytes.strip_suffix(b"\r").unwrap_or(bytes)).map_or(0, |at| at + 1)
}
