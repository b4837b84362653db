//! A text file as blocks of UTF-8, for CSV, JSON and plain text.

use std::ops::Range;
use std::sync::OnceLock;

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};

use super::lines::{count_lines, whole_lines};
use super::{encoding, scan};
use crate::limits::RECORD_BYTES;
use crate::options::ReadOptions;
use crate::storage::{Blob, Spill};
use crate::{Error, Result};

/// The first bytes, which tell the format and the layout.
const HEAD_BYTES: u64 = 256 << 10;

/// A text file without its byte order mark.
///
/// A file in a declared encoding is transcoded whole, and then cut into blocks. A file in a detected one is
/// cut as it is stored, and each block is decoded. The cuts fix the sample order, so neither may change.
#[derive(Clone)]
pub(crate) struct Text {
    blob: Blob,
    /// The encoding of `blob`. Unless declared, it is detected at the first bytes that are not UTF-8.
    encoding: OnceLock<Result<&'static Encoding>>,
    /// Whether such bytes are taken for Windows-1252 without asking the detector.
    assumes_windows_1252: bool,
    /// The start of `blob`, which is dropped once the file is scanned.
    head: Bytes,
    /// The offset of the first row.
    rows_start: u64,
    /// The number of lines above the first row.
    skipped_lines: u64,
    pub(crate) blocks: Vec<TextBlock>,
}

#[derive(Clone)]
pub(crate) struct TextBlock {
    range: Range<u64>,
    /// The number of its first line, counted from 1.
    first_line: u64,
    pub(crate) rows: u64,
}

impl TextBlock {
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.range.end - self.range.start
    }
}

impl Text {
    pub(crate) fn open(file: Blob, options: &ReadOptions, spill: &Spill) -> Result<Self> {
        let (blob, encoding) = match encoding::decode_declared(&file, options.encoding.as_deref(), spill)? {
            Some(decoded) => (decoded, OnceLock::from(Ok(UTF_8))),
            None => (file, OnceLock::new()),
        };
        let head = blob.read_up_to(0, HEAD_BYTES)?;
        Ok(Self {
            blob,
            encoding,
            assumes_windows_1252: options.assumes_windows_1252,
            head,
            rows_start: 0,
            skipped_lines: 0,
            blocks: Vec::new(),
        })
    }

    pub(crate) fn is_remote(&self) -> bool {
        self.blob.is_remote()
    }

    pub(crate) fn is_binary(&self) -> bool {
        let head = &self.head[..self.head.len().min(4096)];
        head.iter().filter(|&&byte| byte < 9 || (14..27).contains(&byte)).count() > 2 + head.len() / 50
    }

    /// Refuses what may be UTF-16 with no byte order mark. It would pass for UTF-8, and chardetng does not know it.
    pub(crate) fn check_encoding(&self) -> Result<()> {
        let head = &self.head[..self.head.len().min(256)];
        if self.encoding.get().is_none() && head.windows(3).any(|bytes| matches!(bytes, [0, 1..=255, 0])) {
            return Err(Error::data(
                "has zero bytes between its letters, as UTF-16 does; name its encoding with --encoding, such as utf-16le",
            ));
        }
        Ok(())
    }

    /// Whether the file begins with an object, perhaps in an array.
    pub(crate) fn is_json(&self) -> bool {
        let start = self.head.trim_ascii_start();
        start.strip_prefix(b"[").unwrap_or(start).trim_ascii_start().starts_with(b"{")
    }

    /// Leaves out the bracket that opens an array, and returns whether the file begins with one.
    pub(crate) fn skip_opening_bracket(&mut self) -> bool {
        let Some(rest) = self.head.trim_ascii_start().strip_prefix(b"[") else { return false };
        self.skip(&self.head.slice(..self.head.len() - rest.len()));
        true
    }

    /// Returns the first whole lines as UTF-8: at least `least` of them, or else the whole file.
    pub(crate) fn first_lines(&mut self, least: u64) -> Result<Bytes> {
        while (self.head.len() as u64) < self.blob.len() {
            let lines = self.head.slice(..whole_lines(&self.head));
            if count_lines(&lines) >= least {
                return self.decode(lines);
            } else if self.head.len() as u64 >= RECORD_BYTES {
                return Err(Error::data(format!(
                    "its first lines are longer than {} MiB; check its format",
                    RECORD_BYTES >> 20
                )));
            }
            self.head = self.blob.read_up_to(0, 4 * self.head.len() as u64)?;
        }
        self.decode(self.head.clone())
    }

    /// Leaves out what stands above the rows. `prefix` is the start of the [first lines](Self::first_lines).
    pub(crate) fn skip(&mut self, prefix: &[u8]) {
        // Windows-1252 stores each character in one byte.
        let stored_len = if self.is_windows_1252() {
            String::from_utf8_lossy(prefix).chars().count()
        } else {
            prefix.len()
        };
        self.rows_start = stored_len as u64;
        self.skipped_lines = count_lines(prefix);
    }

    /// Finds the blocks as [`scan::scan`] does, and returns the fingerprint.
    ///
    /// `scan_block` gets a block as UTF-8, and returns its row count and a result. `merge` gets each block's
    /// index and result, in order.
    pub(crate) fn scan<T: Send>(
        &mut self,
        cut: impl Fn(&[u8]) -> usize,
        scan_block: impl Fn(&[u8]) -> (u64, T) + Sync,
        mut merge: impl FnMut(usize, T) -> Result<()>,
    ) -> Result<u64> {
        self.head = Bytes::new();
        let mut blocks = Vec::new();
        let mut first_line = self.skipped_lines + 1;
        let fingerprint = scan::scan(
            &self.blob.slice(self.rows_start..self.blob.len())?,
            cut,
            |stored| self.decode(stored).map(|bytes| (count_lines(&bytes), scan_block(&bytes))),
            |range, scanned| {
                let (lines, (rows, result)) = scanned?;
                let range = self.rows_start + range.start..self.rows_start + range.end;
                blocks.push(TextBlock { range, first_line, rows });
                first_line += lines;
                merge(blocks.len() - 1, result)
            },
        )?;
        self.blocks = blocks;
        Ok(fingerprint)
    }

    /// Returns a block as UTF-8. In a file that is stored as UTF-8, damaged bytes stay and make bad rows.
    pub(crate) fn read(&self, block: usize) -> Result<Bytes> {
        self.decode(self.blob.read(self.blocks[block].range.clone())?)
    }

    fn decode(&self, stored: Bytes) -> Result<Bytes> {
        if str::from_utf8(&stored).is_ok() {
            return Ok(stored);
        }
        let find = || if self.assumes_windows_1252 { Ok(WINDOWS_1252) } else { encoding::detect(&self.blob) };
        let encoding = self.encoding.get_or_init(find).clone()?;
        Ok(if encoding == UTF_8 {
            stored
        } else {
            encoding.decode_without_bom_handling(&stored).0.into_owned().into()
        })
    }

    /// Returns a function from rising offsets in a block's `bytes` to their line numbers.
    pub(crate) fn line_finder<'a>(
        &self,
        block: usize,
        bytes: &'a [u8],
    ) -> impl FnMut(usize) -> u64 + use<'a> {
        let mut passed = 0;
        let mut line = self.blocks[block].first_line;
        move |offset| {
            line += count_lines(&bytes[std::mem::replace(&mut passed, offset)..offset]);
            line
        }
    }

    fn is_windows_1252(&self) -> bool {
        matches!(self.encoding.get(), Some(&Ok(encoding)) if encoding == WINDOWS_1252)
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        let guess = "is not UTF-8, so it is read as Windows-1252; --encoding names another";
        Vec::from_iter((self.is_windows_1252() && !self.assumes_windows_1252).then(|| guess.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use twox_hash::XxHash3_64;

    use super::*;

    #[test]
    fn detected_text_is_cut_as_it_is_stored_and_declared_text_as_utf8() {
        let stored = b"caf\xe9 cr\xe8me,1\n".repeat(200_000);
        let decoded = "café crème,1\n".repeat(200_000).into_bytes();
        for (label, scanned) in [(None, &stored), (Some("windows-1252"), &decoded)] {
            let spill = Spill::default();
            let options = ReadOptions { encoding: label.map(str::to_owned), ..ReadOptions::default() };
            let mut text = Text::open(spill.keep(&stored[..]).unwrap(), &options, &spill).unwrap();
            let fingerprint = text.scan(whole_lines, |bytes| (count_lines(bytes), ()), |_, ()| Ok(()));
            assert_eq!(fingerprint.unwrap(), XxHash3_64::oneshot(scanned));
            assert_eq!(text.blocks[0].rows as usize, (2 << 20) / (scanned.len() / 200_000));
            assert!([text.read(0).unwrap(), text.read(1).unwrap()].concat() == decoded);
        }
    }
}
