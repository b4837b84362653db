//! Separated text, as programs, spreadsheets and people write it.
//!
//! Opening reads the whole file once, to count its rows and to find each column's type.

mod cells;
mod column;
mod kinds;
mod layout;
mod options;
mod split;

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};

pub(super) use self::cells::is_missing;
use self::column::Column;
use self::kinds::{Conventions, Counts, Kind};
use self::layout::{Layout, enough_lines};
pub use self::options::{Csv, DateOrder};
use self::split::{Dialect, Records};
use super::text::{Tally, Text, composed};
use super::{Cursor, Decoded, Group, Stored, chunks, excerpt};
use crate::data::limits::RECORD_BYTES;
use crate::data::{Source, columns};
use crate::{Error, Result};

pub(super) struct CsvFile {
    text: Text,
    dialect: Dialect,
    decimal: u8,
    missing: Vec<String>,
    width: usize,
    schema: SchemaRef,
    /// For each column of the schema.
    columns: Vec<Found>,
    first_ragged: Option<usize>,
    has_header: bool,
    titles: Option<(u64, u64)>,
    /// Lines with only separators.
    valueless: u64,
    /// Rows that may be several.
    merged: u64,
    fingerprint: u64,
}

struct Found {
    field: usize,
    kind: Kind,
    doubt: Option<String>,
    first_text: Option<usize>,
}

/// Whether a record is one row of a table of `width` columns.
fn misfit(record: &Records, width: usize, dialect: Dialect) -> Option<String> {
    let (fields, first) = (record.fields.len(), record.fields.iter().find(|field| !field.raw.is_empty()));
    // Text with tabs seldom has quoting, so there a quote is a letter.
    if record.stray_quote && dialect.separator != b'\t' {
        Some("has a quote that does not close at the end of a field; mend it".to_owned())
    } else if fields < width || record.fields[width..].iter().any(|field| !field.raw.is_empty()) {
        let first = excerpt(&String::from_utf8_lossy(first.map_or(&[][..], |field| field.raw)));
        Some(format!(
            "has {fields} fields and the table {width}, from {first} on; mend it, or check --separator and --skip-lines"
        ))
    } else {
        None
    }
}

impl CsvFile {
    pub(super) fn open(mut text: Text, source: &Source) -> Result<Self> {
        let options = &source.csv;
        let sampled = loop {
            match enough_lines(&text.sample, text.sample.len() as u64 == text.blob.len(), options) {
                Some(len) => break len,
                None if text.sample.len() as u64 >= RECORD_BYTES => {
                    return Err(Error::data(format!(
                        "its first lines are longer than {} MiB; check its format",
                        RECORD_BYTES >> 20
                    )));
                }
                None => text.sample = text.blob.read_up_to(0, 4 * text.sample.len() as u64)?,
            }
        };
        let Layout { dialect, header, width, start, titles } =
            Layout::find(&text.sample[..sampled], options)?;
        text.skip(start)?;
        text.sample = bytes::Bytes::new();

        let scan = |bytes: &[u8]| {
            let (mut records, mut counts, mut rows, mut ragged) =
                (dialect.records(bytes), vec![Counts::default(); width], 0, false);
            let mut merged = 0;
            while records.advance() {
                rows += 1;
                merged += u64::from(records.may_hide_rows());
                if misfit(&records, width, dialect).is_some() {
                    ragged = true;
                    continue;
                }
                for (counts, cell) in
                    counts.iter_mut().zip(records.fields.iter().map(|field| field.raw.trim_ascii()))
                {
                    if !options.missing.iter().any(|mark| mark.as_bytes() == cell) {
                        counts.add(cell);
                    }
                }
            }
            (rows, ragged, counts, Tally::of(bytes), (records.valueless, merged))
        };
        let (mut counts, mut first_ragged, mut valueless, mut merged) =
            (vec![Counts::default(); width], None, 0, 0);
        let fingerprint = chunks::index(
            &text.blob.clone(),
            |bytes| dialect.whole_records(bytes),
            scan,
            |range, (rows, ragged, found, tally, odd)| {
                (valueless, merged) = (valueless + odd.0, merged + odd.1);
                let chunk = text.chunks.len();
                counts.iter_mut().zip(found).for_each(|(counts, found)| counts.merge(found, chunk));
                first_ragged = first_ragged.or(ragged.then_some(chunk));
                text.add_chunk(range, rows, tally);
                Ok(())
            },
        )?;

        let conventions = Conventions::find(&counts, options, dialect.separator)?;
        let name = |bytes: &Vec<u8>| {
            composed(text.decode(bytes).unwrap_or_else(|| String::from_utf8_lossy(bytes)).trim()).into_owned()
        };
        let names = options
            .names
            .clone()
            .or(header.as_ref().map(|header| header.iter().map(name).collect()))
            .unwrap_or_default();
        let (mut fields, mut columns) = (Vec::new(), Vec::new());
        for (at, counts) in counts.iter().enumerate() {
            let (name, (kind, doubt)) =
                (names.get(at).filter(|name| !name.is_empty()), conventions.kind(counts));
            // A separator at the end of each line.
            if name.is_none() && kind == Kind::Empty && (header.is_some() || at + 1 == width) {
                continue;
            }
            let name = name.cloned().unwrap_or_else(|| format!("column{at}"));
            let (kind, doubt) =
                if columns::any_matches(&source.text, &name) { (Kind::Text, None) } else { (kind, doubt) };
            fields.push(Field::new(name, kind.data_type(), true));
            columns.push(Found {
                field: at,
                kind,
                doubt,
                first_text: counts.first_text.filter(|_| kind != Kind::Text),
            });
        }
        if options.names.is_some() && width > 0 && names.len() != fields.len() {
            return Err(Error::data(format!(
                "it has {} columns, and {} names are given; check --column-names",
                fields.len(),
                names.len()
            )));
        }
        let (schema, decimal, missing) =
            (Arc::new(Schema::new(fields)), conventions.decimal(), options.missing.clone());
        Ok(Self {
            text,
            dialect,
            decimal,
            missing,
            width,
            schema,
            columns,
            first_ragged,
            has_header: header.is_some(),
            titles,
            valueless,
            merged,
            fingerprint,
        })
    }

    /// A spreadsheet's last row, which is no sample.
    fn totals(&self, record: &Records) -> Option<String> {
        let first = String::from_utf8_lossy(record.fields.iter().find(|field| !field.raw.is_empty())?.raw)
            .to_lowercase();
        let is_sum = ["total", "totals", "grand total", "sum"].contains(&first.trim_end_matches(':'));
        let has_numbers = self.columns.iter().any(|column| matches!(column.kind, Kind::Whole | Kind::Real));
        (is_sum && has_numbers && self.has_header).then(|| "looks like a row of totals; remove it".to_owned())
    }
}

impl Stored for CsvFile {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn groups(&self, columns: &[usize]) -> Vec<Group> {
        let has_text = columns.iter().any(|&at| self.columns[at].kind == Kind::Text);
        let groups = self.text.chunks.iter().enumerate().map(|(at, chunk)| {
            let bytes =
                8 * chunk.rows * columns.len() as u64 + if has_text { self.text.chunk_bytes(at) } else { 0 };
            Group { rows: chunk.rows, bytes, divisible: false }
        });
        groups.collect()
    }

    fn read(&self, columns: &[usize], group: usize, rows: Range<u64>, _: &mut Cursor) -> Result<Decoded> {
        let (bytes, mut decoded, rows) = (self.text.read(group)?, Decoded::default(), rows.end as usize);
        let (mut records, mut line) = (self.dialect.records(&bytes), self.text.line_finder(group, &bytes));
        let mut built: Vec<_> = columns.iter().map(|&at| Column::new(self.columns[at].kind, rows)).collect();
        for row in 0..rows {
            records.advance();
            let is_last = row + 1 == rows && group + 1 == self.text.chunks.len();
            let mut problem = misfit(&records, self.width, self.dialect)
                .or_else(|| is_last.then(|| self.totals(&records))?)
                .map(|problem| format!(" {problem}"));
            for (column, &at) in built.iter_mut().zip(columns) {
                if problem.is_some() {
                    column.push_null();
                } else if let Some(found) = column.push(&records.fields[self.columns[at].field], self) {
                    problem = Some(format!(", column {:?} {found}", self.schema.field(at).name()));
                }
            }
            decoded
                .bad
                .extend(problem.map(|problem| (row, format!("line {}{problem}", line(records.start)))));
        }
        decoded.columns = built.into_iter().map(Column::finish).collect::<Result<_>>()?;
        Ok(decoded)
    }

    fn check(&self, columns: &[usize]) -> Result<Option<usize>> {
        if let Some((at, doubt)) = columns.iter().find_map(|&at| Some((at, self.columns[at].doubt.as_ref()?)))
        {
            return Err(Error::data(format!("column {:?} {doubt}", self.schema.field(at).name())));
        }
        Ok(columns.iter().filter_map(|&at| self.columns[at].first_text).chain(self.first_ragged).min())
    }

    fn warnings(&self) -> Vec<String> {
        let titles = self.titles.map(|(first, last)| {
            let lines =
                if first == last { format!("line {first}") } else { format!("lines {first} to {last}") };
            format!(
                "has {lines} above its table, which is passed over; --skip-lines says where the table starts"
            )
        });
        let valueless = (self.valueless > 0).then(|| {
            format!("has lines with no value in any column, which are not rows: {}", self.valueless)
        });
        let merged = (self.merged > 0).then(|| format!("has fields in quotes that span what look like rows: {}; if those quotes are letters, write it with quoting", self.merged));
        self.text.warnings().into_iter().chain(titles).chain(valueless).chain(merged).collect()
    }

    fn details(&self) -> Option<String> {
        let header = if self.has_header { "a header" } else { "no header" };
        let (separator, decimal) = (char::from(self.dialect.separator), char::from(self.decimal));
        Some(format!(
            "it is read with {header}, --separator {separator:?} and --decimal {decimal:?}; --header and --column-names say otherwise"
        ))
    }
}
