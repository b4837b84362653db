//! Splits bytes into records and fields, as in RFC 4180, with any line ends and with spaces around fields.
//!
//! The `csv` crate takes no quote after a space, and reads an unclosed quote to the end without a word.

use std::borrow::Cow;

use memchr::{memchr, memchr2};

use super::dialect::Dialect;
use crate::formats::common::whole_lines;
use crate::limits::COLUMNS;

#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    /// The field without its quotes, or else without the spaces around it.
    pub(super) raw: &'a [u8],
    pub(super) quoted: bool,
}

pub(super) struct Records<'a> {
    bytes: &'a [u8],
    dialect: Dialect,
    /// The offsets of the current record and of the next.
    pub(super) start: usize,
    pub(super) end: usize,
    /// The record's fields. Past the limit on columns, one stands for all: the first that is not empty.
    pub(super) fields: Vec<Field<'a>>,
    /// The number of fields, with those past the limit.
    pub(super) width: usize,
    /// Whether the record has a quote that does not close at the end of a field. Such a quote counts as a
    /// letter.
    pub(super) stray_quote: bool,
    /// The number of records so far that had only separators.
    pub(super) valueless: u64,
    /// Whether more bytes could change the record.
    incomplete: bool,
}

impl Dialect {
    pub(super) fn records(self, bytes: &[u8]) -> Records<'_> {
        Records {
            bytes,
            dialect: self,
            start: 0,
            end: 0,
            fields: Vec::new(),
            width: 0,
            stray_quote: false,
            valueless: 0,
            incomplete: false,
        }
    }

    /// Returns the length of the records that no later bytes can change.
    pub(super) fn whole_records(self, bytes: &[u8]) -> usize {
        if !self.quotes || memchr(b'"', bytes).is_none() {
            return whole_lines(bytes);
        }
        let mut records = self.records(bytes);
        let mut whole = 0;
        while records.advance_one() && !records.incomplete {
            whole = records.end;
        }
        whole
    }

    pub(super) fn unescape<'a>(self, field: &Field<'a>) -> Cow<'a, [u8]> {
        let is_escape = |byte: &u8| *byte == b'"' || (self.backslashes && *byte == b'\\');
        if !field.quoted || !field.raw.iter().any(is_escape) {
            return field.raw.into();
        }
        let mut bytes = field.raw.iter().peekable();
        let mut plain = Vec::new();
        while let Some(byte) = bytes.next() {
            plain.push(*bytes.next_if(|next| is_escape(byte) && is_escape(next)).unwrap_or(byte));
        }
        plain.into()
    }
}

impl<'a> Records<'a> {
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
        let bytes = self.bytes;
        self.start = self.end;
        self.stray_quote = false;
        self.incomplete = false;
        self.fields.clear();
        self.width = 0;
        let mut at = self.start;
        while self.start < bytes.len() {
            at = self.past_spaces(at, true);
            at = self.quoted(at).unwrap_or_else(|| {
                let end = at + self.dialect.field_len(&bytes[at..]);
                self.push(Field { raw: bytes[at..end].trim_ascii_end(), quoted: false });
                end
            });
            let separator = self.dialect.separator_len(&bytes[at..]);
            at += separator.unwrap_or(0);
            if separator.is_none()
                || (self.dialect.has_blanks && matches!(bytes.get(at), None | Some(b'\n' | b'\r')))
            {
                self.end = bytes.len().min(at + if bytes[at..].starts_with(b"\r\n") { 2 } else { 1 });
                self.incomplete |= matches!(bytes[at..], [] | [b'\r']);
                return true;
            }
        }
        false
    }

    fn push(&mut self, field: Field<'a>) {
        self.width += 1;
        match self.fields.get_mut(COLUMNS) {
            None => self.fields.push(field),
            Some(rest) if rest.raw.is_empty() => *rest = field,
            Some(_) => {}
        }
    }

    /// Takes a quoted field that starts at `at`, and gives its end.
    fn quoted(&mut self, at: usize) -> Option<usize> {
        let bytes = self.bytes;
        let mut next = at + 1;
        if bytes.get(at) != Some(&b'"') || !self.dialect.quotes {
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
            self.incomplete |= end + self.dialect.rest_len() >= bytes.len();
            if matches!(bytes.get(end), None | Some(b'\n' | b'\r'))
                || self.dialect.separator_len(&bytes[end..]).is_some()
            {
                self.push(Field { raw: &bytes[at + 1..found], quoted: true });
                return Some(end);
            }
            self.stray_quote = true;
            return None;
        }
        self.stray_quote = true;
        self.incomplete = true;
        None
    }

    /// Skips spaces. With a space as the separator, several before a field count as one.
    fn past_spaces(&self, at: usize, leading: bool) -> usize {
        let is_space = |&&byte: &&u8| {
            let is_separator = byte == self.dialect.separator || (self.dialect.has_blanks && !leading);
            (byte == b' ' && leading) || (matches!(byte, b' ' | b'\t') && !is_separator)
        };
        at + self.bytes[at..].iter().take_while(is_space).count()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn split(dialect: Dialect, bytes: &[u8]) -> Vec<Vec<Vec<u8>>> {
        let mut records = dialect.records(bytes);
        let mut found = Vec::new();
        while records.advance() {
            found.push(records.fields.iter().map(|field| dialect.unescape(field).into_owned()).collect());
        }
        found
    }

    proptest! {
            #![proptest_config(crate::testing::seeded(2000))]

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
                prop_assert_eq!(split(Dialect::of(separator), &writer.into_inner().unwrap()), rows);
            }

            #[test]
            fn a_cut_changes_no_record(text in "[a,\"\\\\\n\r ]{0,40}", window in 0..40_usize, backslashes: bool) {
    let dialect = Dialect { backslashes, ..Dialect::of(b',') };
    let bytes = text.as_bytes();
                let (before, after) = bytes.split_at(dialect.whole_records(&bytes[..window.min(bytes.len())]));
                prop_assert_eq!([split(dialect, before), split(dialect, after)].concat(), split(dialect, bytes));
            }
        }
}
