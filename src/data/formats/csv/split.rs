//! Bytes to records and fields, as in RFC 4180, with any line ends and with spaces around fields.
//!
//! The `csv` crate takes no quote after a space, and reads an unclosed quote to the end without a word.

use std::borrow::Cow;

use memchr::{memchr, memchr2};

use crate::data::formats::text::whole_lines;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Dialect {
    pub(super) separator: u8,
    /// A backslash escapes within quotes, as Spark writes them.
    pub(super) backslashes: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    /// Without its quotes, or else without the spaces around it.
    pub(super) raw: &'a [u8],
    pub(super) quoted: bool,
}

pub(super) struct Records<'a> {
    bytes: &'a [u8],
    dialect: Dialect,
    /// Where the current record starts, and where the next does.
    pub(super) start: usize,
    pub(super) end: usize,
    pub(super) fields: Vec<Field<'a>>,
    /// It has a quote that does not close at the end of a field, and is split as if that were a letter.
    pub(super) stray_quote: bool,
    /// The records so far that had only separators.
    pub(super) valueless: u64,
    /// More bytes could make it another record.
    open: bool,
}

impl Dialect {
    pub(super) fn records(self, bytes: &[u8]) -> Records<'_> {
        Records {
            bytes,
            dialect: self,
            start: 0,
            end: 0,
            fields: Vec::new(),
            stray_quote: false,
            valueless: 0,
            open: false,
        }
    }

    /// The length of the records that no later bytes can change.
    pub(super) fn whole_records(self, bytes: &[u8]) -> usize {
        if memchr(b'"', bytes).is_none() {
            return whole_lines(bytes);
        }
        let (mut records, mut whole) = (self.records(bytes), 0);
        while records.advance_one() && !records.open {
            whole = records.end;
        }
        whole
    }

    pub(super) fn unescape<'a>(self, field: &Field<'a>) -> Cow<'a, [u8]> {
        let is_escape = |byte: &u8| *byte == b'"' || (self.backslashes && *byte == b'\\');
        if !field.quoted || !field.raw.iter().any(is_escape) {
            return field.raw.into();
        }
        let (mut bytes, mut plain) = (field.raw.iter().peekable(), Vec::new());
        while let Some(byte) = bytes.next() {
            plain.push(*bytes.next_if(|next| is_escape(byte) && is_escape(next)).unwrap_or(byte));
        }
        plain.into()
    }
}

impl Records<'_> {
    /// Moves to the next record that has anything but separators and spaces.
    pub(super) fn advance(&mut self) -> bool {
        while self.advance_one() {
            // One empty field in quotes is how a single column says that a value is missing.
            if self.fields.iter().any(|field| !field.raw.is_empty())
                || matches!(self.fields[..], [Field { quoted: true, .. }])
            {
                return true;
            }
            self.valueless += u64::from(self.fields.len() > 1);
        }
        false
    }

    /// Whether a field in quotes has the lines and tabs of whole rows, so that its quotes may be letters.
    pub(super) fn may_hide_rows(&self) -> bool {
        let count = |field: &Field, byte: u8| memchr::memchr_iter(byte, field.raw).count();
        self.dialect.separator == b'\t'
            && self.fields.iter().any(|field| {
                field.quoted
                    && count(field, b'\n') > 0
                    && count(field, b'\t') == count(field, b'\n') * (self.fields.len() - 1).max(1)
            })
    }

    fn advance_one(&mut self) -> bool {
        let (bytes, separator) = (self.bytes, self.dialect.separator);
        (self.start, self.stray_quote, self.open) = (self.end, false, false);
        self.fields.clear();
        let mut at = self.start;
        while self.start < bytes.len() {
            at = self.past_spaces(at, true);
            at = self.quoted(at).unwrap_or_else(|| {
                let len =
                    bytes[at..].iter().position(|&byte| byte == separator || byte == b'\n' || byte == b'\r');
                let end = len.map_or(bytes.len(), |len| at + len);
                self.fields.push(Field { raw: bytes[at..end].trim_ascii_end(), quoted: false });
                end
            });
            if bytes.get(at) != Some(&separator) {
                self.end = bytes.len().min(at + if bytes[at..].starts_with(b"\r\n") { 2 } else { 1 });
                self.open |= matches!(bytes[at..], [] | [b'\r']);
                return true;
            }
            at += 1;
        }
        false
    }

    /// Takes a quoted field that starts at `at`, and gives its end.
    fn quoted(&mut self, at: usize) -> Option<usize> {
        let (bytes, mut next) = (self.bytes, at + 1);
        if bytes.get(at) != Some(&b'"') {
            return None;
        }
        let escape = if self.dialect.backslashes { b'\\' } else { b'"' };
        while let Some(found) =
            bytes.get(next..).and_then(|rest| memchr2(b'"', escape, rest)).map(|len| next + len)
        {
            if bytes[found] == b'\\' || bytes.get(found + 1) == Some(&b'"') {
                next = found + 2;
                continue;
            }
            let end = self.past_spaces(found + 1, false);
            if bytes.get(end).is_none_or(|byte| [self.dialect.separator, b'\n', b'\r'].contains(byte)) {
                self.open |= end == bytes.len();
                self.fields.push(Field { raw: &bytes[at + 1..found], quoted: true });
                return Some(end);
            }
            self.stray_quote = true;
            return None;
        }
        (self.stray_quote, self.open) = (true, true);
        None
    }

    /// With a space as the separator, a run of them before a field counts as one.
    fn past_spaces(&self, at: usize, leading: bool) -> usize {
        let is_space = |&&byte: &&u8| {
            (byte == b' ' && leading) || (matches!(byte, b' ' | b'\t') && byte != self.dialect.separator)
        };
        at + self.bytes[at..].iter().take_while(is_space).count()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn split(dialect: Dialect, bytes: &[u8]) -> Vec<Vec<Vec<u8>>> {
        let (mut records, mut found) = (dialect.records(bytes), Vec::new());
        while records.advance() {
            found.push(records.fields.iter().map(|field| dialect.unescape(field).into_owned()).collect());
        }
        found
    }

    proptest! {
        #![proptest_config(crate::data::seeded(2000))]

        #[test]
        fn what_the_csv_crate_writes_comes_back(
            rows in prop::collection::vec(prop::collection::vec("[a-c,;\"\\\\\n\r é]{0,5}x", 3), 0..6),
            separator in prop::sample::select(b",;\t".to_vec()),
            crlf: bool,
        ) {
            let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|text| text.trim_start_matches(' ').as_bytes().to_vec()).collect()).collect();
            let ending = if crlf { csv::Terminator::CRLF } else { csv::Terminator::Any(b'\n') };
            let mut writer = csv::WriterBuilder::new().delimiter(separator).terminator(ending).from_writer(Vec::new());
            rows.iter().for_each(|row| writer.write_record(row).unwrap());
            prop_assert_eq!(split(Dialect { separator, backslashes: false }, &writer.into_inner().unwrap()), rows);
        }

        #[test]
        fn a_cut_changes_no_record(text in "[a,\"\\\\\n\r ]{0,40}", window in 0..40_usize, backslashes: bool) {
            let (dialect, bytes) = (Dialect { separator: b',', backslashes }, text.as_bytes());
            let (before, after) = bytes.split_at(dialect.whole_records(&bytes[..window.min(bytes.len())]));
            prop_assert_eq!([split(dialect, before), split(dialect, after)].concat(), split(dialect, bytes));
        }
    }
}
