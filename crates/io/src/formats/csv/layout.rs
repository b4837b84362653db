//! Finds the separator, the header and the first row in the start of a file.

use std::collections::BTreeMap;

use super::cells::{LONGEST_VALUE, boolean, number, plain_integer};
use super::dates::timestamp;
use super::dialect::Dialect;
use super::split::{Field, Records};
use crate::errors::excerpt;
use crate::formats::common::{count_lines, is_missing};
use crate::limits::COLUMNS;
use crate::options::{CsvOptions, DateOrder, ReadOptions};
use crate::{Error, Result};

const SAMPLED_RECORDS: usize = 200;
/// The most records above a header that is still found.
const TITLE_RECORDS: usize = 50;

pub(super) struct Layout {
    pub(super) dialect: Dialect,
    pub(super) header: Option<Vec<Vec<u8>>>,
    /// Whether the first line may as well be a header as a row.
    pub(super) is_header_unsure: bool,
    pub(super) width: usize,
    /// The offset of the first row.
    pub(super) start: usize,
    /// The first and the last line that were taken for titles, counted from 1.
    pub(super) titles: Option<(u64, u64)>,
}

struct Record<'a> {
    start: usize,
    end: usize,
    fields: Vec<Field<'a>>,
    width: usize,
    stray_quote: bool,
}

impl Record<'_> {
    fn filled(&self) -> usize {
        self.fields.iter().filter(|field| !field.raw.is_empty()).count()
    }

    fn has_values(&self) -> bool {
        self.fields.iter().any(is_value)
    }
}

fn is_value(field: &Field) -> bool {
    let cell = field.raw;
    let is_date =
        || [DateOrder::DayFirst, DateOrder::MonthFirst].iter().any(|&order| timestamp(cell, order).is_some());
    cell.len() < LONGEST_VALUE
        && !is_missing(cell)
        && (number(cell, b'.').or(number(cell, b',')).is_some() || boolean(cell).is_some() || is_date())
}

fn sample(bytes: &[u8], start: usize, dialect: Dialect) -> Vec<Record<'_>> {
    let mut records = dialect.records(bytes);
    let mut found = Vec::new();
    records.end = start;
    while found.len() < SAMPLED_RECORDS && records.advance() {
        found.push(Record {
            start: records.start,
            end: records.end,
            fields: records.fields.clone(),
            width: records.width,
            stray_quote: records.stray_quote,
        });
    }
    found
}

/// Returns the most common number of fields, and how many records have it.
fn usual_width(records: &[Record]) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    records.iter().for_each(|record| *counts.entry(record.fields.len()).or_insert(0) += 1);
    counts.into_iter().max_by_key(|&(_, count)| count).unwrap_or((1, 0))
}

impl Layout {
    /// Finds the layout in `bytes`, which are the file's first whole lines. The dialect is guessed unless one is `chosen`.
    pub(super) fn find(bytes: &[u8], read_options: &ReadOptions, chosen: Option<Dialect>) -> Result<Self> {
        let options = &read_options.csv;
        let is_corrected = !read_options.as_first_release;
        let mut start =
            (0..options.skip_lines.unwrap_or(0).min(bytes.len())).fold(0, |at, _| line_end(bytes, at));
        let mut given = Dialect::given(options)?;
        // Excel names the separator in a first line such as `sep=;`.
        if let [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', named, b'\r' | b'\n', ..] = bytes[start..] {
            given = given.or(Some(Dialect::of(named)));
            start = line_end(bytes, start);
        }
        if given.is_none() && is_corrected && is_libsvm(&sample(bytes, start, Dialect::BLANKS)) {
            return Err(Error::data(
                "is in LIBSVM's format; write it as Parquet with sparse vectors, as Spark does, or as CSV",
            ));
        }
        let dialect = chosen.unwrap_or_else(|| dialect(bytes, start, given, read_options));
        let records = sample(bytes, start, dialect);
        let Some(first) = first_of_table(&records, options) else {
            return Ok(Self {
                dialect,
                header: None,
                is_header_unsure: false,
                width: 0,
                start: bytes.len(),
                titles: None,
            });
        };
        let top = &records[first];
        let rest = &records[first + 1..];
        let has_header = options
            .header
            .unwrap_or_else(|| is_header(top, rest, options) || (is_corrected && names_periods(top, rest)));
        let width = if has_header { top.fields.len() } else { usual_width(&records[first..]).0 };
        if width > COLUMNS {
            return Err(Error::data(format!(
                "it has {} columns, past the limit of {COLUMNS}; check its line ends",
                records.iter().map(|record| record.width).max().unwrap_or(width)
            )));
        }
        let line = |record: &Record| count_lines(&bytes[..record.start]) + 1;
        Ok(Self {
            dialect,
            header: has_header.then(|| {
                top.fields.iter().map(|field| dialect.unescape(field).trim_ascii().to_vec()).collect()
            }),
            is_header_unsure: options.header.is_none()
                && options.names.is_none()
                && is_header_unsure(top, rest, has_header),
            width,
            start: if has_header { top.end } else { top.start },
            titles: first.checked_sub(1).map(|last| (line(&records[0]), line(&records[last]))),
        })
    }

    /// Says why a record is not one row of the table, if it is not.
    pub(super) fn malformed(&self, record: &Records) -> Option<String> {
        let fields = record.width;
        let width = self.width;
        // Text with tabs seldom has quoting, so there a quote is a letter.
        if record.stray_quote && self.dialect.separator != b'\t' {
            Some("has a quote that does not close at the end of a field; mend it, or check --quoting and --backslash-escapes".to_owned())
        } else if fields < width || record.fields[width..].iter().any(|field| !field.raw.is_empty()) {
            let first = record.fields.iter().find(|field| !field.raw.is_empty());
            let first = excerpt(&String::from_utf8_lossy(first.map_or(&[][..], |field| field.raw)));
            Some(format!(
                "has {fields} fields and the table {width}, from {first} on; mend it, or {}",
                if width == 1 {
                    "for plain text give --format lines"
                } else {
                    "check --separator, --quoting and --skip-lines"
                }
            ))
        } else {
            None
        }
    }
}

fn line_end(bytes: &[u8], start: usize) -> usize {
    let end = memchr::memchr2(b'\n', b'\r', &bytes[start..]).map_or(bytes.len(), |len| start + len + 1);
    end + usize::from(end > start && bytes[end - 1..].starts_with(b"\r\n"))
}

/// Chooses the separator that gives the most records one width. With decimal commas a comma does so too, so
/// it loses ties.
fn dialect(bytes: &[u8], start: usize, given: Option<Dialect>, options: &ReadOptions) -> Dialect {
    let score = |dialect: &Dialect| {
        let records = sample(bytes, start, *dialect);
        let (width, count) = usual_width(&records);
        let strays = records.iter().filter(|record| record.stray_quote).count();
        let per_mille = if width > 1 { 1000 * count / records.len() } else { 0 };
        (per_mille, width == 1 && dialect.separator == b',', std::cmp::Reverse(strays))
    };
    let best = |separators: &[Dialect]| {
        separators
            .iter()
            .flat_map(|one| one.variants(&options.csv))
            .max_by_key(score)
            .expect("there is a separator to try")
    };
    let usual = given.map_or_else(|| best(&b",|;\t".map(Dialect::of)), |given| best(&[given]));
    if given.is_some() || options.as_first_release || score(&usual).0 == 1000 {
        return usual;
    }
    // Blanks also stand between words, and within one date or number.
    let cells = |dialect| sample(bytes, start, dialect).into_iter().skip(1).flat_map(|record| record.fields);
    let parts_numbers = || {
        2 * cells(Dialect::BLANKS).filter(is_value).count() > cells(Dialect::BLANKS).count()
            && !cells(usual).any(|cell| is_value(&cell))
    };
    match [Dialect::COLONS, Dialect::BLANKS].map(|other| best(&[other])) {
        [colons, _] if score(&colons).0 == 1000 => colons,
        [_, blanks] if score(&blanks).0 == 1000 && parts_numbers() => blanks,
        _ => usual,
    }
}

/// Whether all cells are text, or the first record is taken for a row though it counts 0, 1, 2… as pandas' names do.
fn is_header_unsure(top: &Record, rest: &[Record], has_header: bool) -> bool {
    let is_numbered = top.fields.len() > 1
        && (0..).zip(&top.fields).all(|(at, field)| plain_integer(field.raw) == Some(at));
    !rest.is_empty()
        && ((is_numbered && !has_header)
            || ![top].into_iter().chain(rest.iter().take(20)).any(Record::has_values))
}

/// Whether each record is a label and then pairs such as `7:0.5`, with rising indices.
fn is_libsvm(records: &[Record]) -> bool {
    let index = |field: &Field| {
        let (index, value) = field.raw.split_at(field.raw.iter().position(|&byte| byte == b':')?);
        number(&value[1..], b'.').and(if index == b"qid" { Some(-1) } else { plain_integer(index) })
    };
    let is_row = |record: &Record| {
        let indices: Option<Vec<_>> = record.fields[1..].iter().map(index).collect();
        number(record.fields[0].raw, b'.').is_some() && indices.is_some_and(|indices| indices.is_sorted())
    };
    records.iter().any(|record| record.fields.len() > 2) && records.iter().all(is_row)
}

/// Whether the first record has years or dates above columns that hold neither, as in `country,2019,2020`.
fn names_periods(top: &Record, rest: &[Record]) -> bool {
    let is_period = |field: &Field| match plain_integer(field.raw) {
        Some(year) => (1800..=2200).contains(&year),
        None => {
            is_value(field)
                && number(field.raw, b'.').or(number(field.raw, b',')).is_none()
                && boolean(field.raw).is_none()
        }
    };
    let values: Vec<_> = top.fields.iter().enumerate().filter(|(_, field)| is_value(field)).collect();
    let periods_below =
        |at: usize| rest.iter().filter(|record| record.fields.get(at).is_some_and(is_period)).count();
    values.len() >= 2
        && values.iter().all(|(at, field)| is_period(field) && 4 * periods_below(*at) < rest.len())
}

/// Finds the record after any titles: a header below sparser records, or else the first that is about as wide
/// as the rest.
fn first_of_table(records: &[Record], options: &CsvOptions) -> Option<usize> {
    if options.skip_lines.is_some() || records.is_empty() {
        return records.first().map(|_| 0);
    }
    let width = usual_width(records).0;
    let fullest =
        records.iter().filter(|record| record.fields.len() == width).map(Record::filled).max().unwrap_or(0);
    let header = records.iter().take(TITLE_RECORDS).position(|record| {
        record.fields.len() <= width
            && record.filled() >= fullest.saturating_sub(1).max(2)
            && !record.has_values()
    });
    let is_title = |record: &Record, header: &Record| {
        record.fields.len() != width
            && record.filled() < header.filled() - usize::from(record.has_values() && width > 3)
            || record.filled() < header.filled() && (2 * record.filled() <= width || !record.has_values())
    };
    let above = |&at: &usize| records[..at].iter().all(|record| is_title(record, &records[at]));
    let header = header
        .filter(|_| options.header != Some(false))
        .filter(above)
        .filter(|&at| is_header(&records[at], &records[at + 1..], options));
    header.or_else(|| records.iter().position(|record| 2 * record.fields.len() > width))
}

fn is_header(top: &Record, rest: &[Record], options: &CsvOptions) -> bool {
    let below = |at: usize| {
        rest.iter().filter_map(move |record| record.fields.get(at)).filter(|field| !is_missing(field.raw))
    };
    let holds_values = |at: usize| {
        below(at).take(20).filter(|field| is_value(field)).count() * 2 > below(at).take(20).count()
    };
    let is_mark =
        |cell: &[u8]| is_missing(cell) || options.missing.iter().any(|mark| mark.as_bytes() == cell);
    let cells = || top.fields.iter().enumerate();
    let as_given = |names: &Vec<String>| {
        names.iter().zip(&top.fields).any(|(name, field)| name.as_bytes().eq_ignore_ascii_case(field.raw))
    };
    // Names are given for a file with none, so a word among its first values is a bad cell.
    if top.has_values() && options.names.as_ref().is_some_and(|names| !as_given(names)) {
        return false;
    }
    if cells().any(|(at, field)| !is_mark(field.raw) && !is_value(field) && holds_values(at)) {
        return true;
    }
    // pandas numbers the columns that have no names.
    let numbered = top.fields.iter().skip_while(|field| field.raw.is_empty()).enumerate();
    if top.filled() >= 3 && numbered.clone().all(|(at, field)| field.raw == at.to_string().as_bytes()) {
        return options.names.is_none()
            && !rest.iter().take(1).any(|next| {
                next.fields.iter().all(|field| plain_integer(field.raw).is_some()) && top.filled() < 8
            });
    }
    // All cells are text, and a name does not come again in its own column.
    let recurs = || cells().any(|(at, field)| below(at).any(|other| other.raw == field.raw));
    !top.has_values() && options.names.as_ref().map_or_else(|| !recurs(), as_given)
}
