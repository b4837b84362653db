//! A CSV file as a fragment.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};

use super::column::{CellFormat, ColumnBuilder};
use super::inference::{Conventions, Counts, Kind};
use super::layout::Layout;
use super::scanned::Scanned;
use super::split::Records;
use super::summary::Summary;
use crate::columns::NameSet;
use crate::formats::common::{NOT_UTF8, Text, to_nfc};
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup};
use crate::options::{CsvOptions, ReadOptions};
use crate::{Error, Result};

pub(crate) struct CsvFile {
    text: Text,
    layout: Layout,
    cell_format: CellFormat,
    schema: SchemaRef,
    verbatim: Vec<bool>,
    /// What was inferred about each column of the schema.
    columns: Vec<InferredColumn>,
    /// The totals of the scan, without its counts for each field.
    summary: Summary,
    fingerprint: u64,
}

struct InferredColumn {
    /// The index of its field in a record.
    field: usize,
    kind: Kind,
    /// What can be read in two ways, and the option that settles it.
    ambiguity: Option<String>,
    /// A cell that is read as a number, and might be a list of ids.
    might_be_list: Option<String>,
    /// The first block in which this column, though not of text, has a cell that can only be text.
    first_text: Option<usize>,
}

/// Returns the names that the options give, or else those of the header.
fn column_names(layout: &Layout, options: &CsvOptions) -> Result<Vec<String>> {
    if let Some(names) = &options.names {
        return Ok(names.clone());
    }
    let name = |bytes: &Vec<u8>| match str::from_utf8(bytes) {
        Ok(name) => Ok(to_nfc(name.trim()).into_owned()),
        Err(_) => Err(Error::data(format!("its header {NOT_UTF8}"))),
    };
    layout.header.iter().flatten().map(name).collect()
}

fn infer_columns(
    layout: &Layout,
    counts: &[Counts],
    conventions: &Conventions,
    options: &ReadOptions,
) -> Result<(SchemaRef, Vec<InferredColumn>)> {
    let names = column_names(layout, &options.csv)?;
    let as_text = options.all_text_columns();
    let wanted = options.columns.as_deref().map(NameSet::new);
    let mut fields = Vec::new();
    let mut inferred = Vec::new();
    for (field, counts) in counts.iter().enumerate() {
        let name = names.get(field).filter(|name| !name.is_empty());
        let (mut kind, mut ambiguity) = conventions.kind(counts);
        // A separator at the end of each line makes no column.
        if name.is_none() && kind == Kind::Empty && (layout.header.is_some() || field + 1 == layout.width) {
            continue;
        }
        let name = name.cloned().unwrap_or_else(|| format!("column{field}"));
        if as_text.contains(&name) {
            kind = Kind::Text;
            ambiguity = None;
        }
        let first_text = if kind == Kind::Text { None } else { counts.first_text };
        let is_read = kind != Kind::Text
            && ambiguity.is_none()
            && wanted.as_ref().is_none_or(|wanted| wanted.contains(&name));
        let might_be_list = conventions.might_be_list(counts).filter(|_| is_read).cloned();
        fields.push(Field::new(name, kind.data_type(), true));
        inferred.push(InferredColumn { field, kind, ambiguity, might_be_list, first_text });
    }
    if options.csv.names.is_some() && layout.width > 0 && names.len() != fields.len() {
        return Err(Error::data(format!(
            "it has {} columns, and {} names are given; check --column-names",
            fields.len(),
            names.len()
        )));
    }
    Ok((Arc::new(Schema::new(fields)), inferred))
}

impl CsvFile {
    pub(crate) fn open(text: Text, options: &ReadOptions) -> Result<Self> {
        let csv = &options.csv;
        let Scanned { text, mut layout, mut summary, fingerprint } = Scanned::of(text, options)?;
        let names = column_names(&layout, csv)?;
        layout.is_header_unsure &= !names.iter().any(|name| options.names_column(name));

        let mut counts = std::mem::take(&mut summary.fields);
        if !options.as_first_release {
            // What is read as text says nothing of how the file writes its numbers.
            let as_text = options.all_text_columns();
            counts
                .iter_mut()
                .zip(&names)
                .filter(|(_, name)| as_text.contains(name))
                .for_each(|(counts, _)| *counts = Counts::default());
        }
        let conventions = Conventions::find(&counts, options, layout.dialect.separator)?;
        let (schema, columns) = infer_columns(&layout, &counts, &conventions, options)?;
        let cell_format = CellFormat {
            dialect: layout.dialect,
            decimal: conventions.decimal(),
            missing: csv.missing.clone(),
        };
        let verbatim = options.verbatim(&schema);
        Ok(Self { text, layout, cell_format, schema, verbatim, columns, summary, fingerprint })
    }

    /// Refuses a spreadsheet's last row of totals, which is no sample.
    fn totals(&self, record: &Records) -> Option<String> {
        let first = String::from_utf8_lossy(record.fields.iter().find(|field| !field.raw.is_empty())?.raw)
            .to_lowercase();
        let is_sum = ["total", "totals", "grand total", "sum"].contains(&first.trim_end_matches(':'));
        let has_numbers =
            self.columns.iter().any(|column| matches!(column.kind, Kind::Integer | Kind::Float));
        (is_sum && has_numbers && self.layout.header.is_some())
            .then(|| "looks like a row of totals; remove it".to_owned())
    }
}

impl Fragment for CsvFile {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        let has_text = columns.iter().any(|&at| self.columns[at].kind == Kind::Text);
        let row_groups = self.text.blocks.iter().map(|block| {
            let bytes =
                8 * block.rows * columns.len() as u64 + if has_text { block.stored_bytes() } else { 0 };
            RowGroup { rows: block.rows, bytes, divisible: false }
        });
        row_groups.collect()
    }

    fn read(&self, columns: &[usize], group: usize, rows: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        let bytes = self.text.read(group)?;
        let mut decoded = Decoded::default();
        let rows = rows.end as usize;
        let mut records = self.layout.dialect.records(&bytes);
        let mut line = self.text.line_finder(group, &bytes);
        let mut built: Vec<_> = columns
            .iter()
            .map(|&at| ColumnBuilder::new(self.columns[at].kind, rows, self.verbatim[at]))
            .collect();
        for row in 0..rows {
            records.advance();
            let is_last = row + 1 == rows && group + 1 == self.text.blocks.len();
            let mut problem = self
                .layout
                .malformed(&records)
                .or_else(|| is_last.then(|| self.totals(&records))?)
                .map(|problem| format!(" {problem}"));
            for (column, &at) in built.iter_mut().zip(columns) {
                if problem.is_some() {
                    column.push_null();
                } else if let Some(found) =
                    column.push(&records.fields[self.columns[at].field], &self.cell_format)
                {
                    problem = Some(format!(", column {:?} {found}", self.schema.field(at).name()));
                }
            }
            decoded
                .bad
                .extend(problem.map(|problem| (row, format!("line {}{problem}", line(records.start)))));
        }
        decoded.columns = built.into_iter().map(ColumnBuilder::finish).collect::<Result<_>>()?;
        Ok(decoded)
    }

    fn check(&self, columns: &[usize]) -> Result<Option<usize>> {
        if let Some((at, ambiguity)) =
            columns.iter().find_map(|&at| Some((at, self.columns[at].ambiguity.as_ref()?)))
        {
            return Err(Error::data(format!("column {:?} {ambiguity}", self.schema.field(at).name())));
        }
        Ok(columns
            .iter()
            .filter_map(|&at| self.columns[at].first_text)
            .chain(self.summary.first_malformed)
            .min())
    }

    fn warnings(&self) -> Vec<String> {
        let titles = self.layout.titles.map(|(first, last)| {
            let lines =
                if first == last { format!("line {first}") } else { format!("lines {first} to {last}") };
            format!(
                "has {lines} above its table, which is passed over; --skip-lines says where the table starts"
            )
        });
        let valueless = (self.summary.valueless_lines > 0).then(|| {
            format!(
                "has lines with no value in any column, which are not rows: {}",
                self.summary.valueless_lines
            )
        });
        let merged = (self.summary.merged_rows > 0).then(|| {
            let advice = match self.layout.dialect.quotes {
                true => "if those quotes are letters, give --quoting no",
                false => "those quotes are read as letters, unless you give --quoting yes",
            };
            format!(
                "has fields in quotes that span what look like rows: {}; {advice}",
                self.summary.merged_rows
            )
        });
        let header = self.layout.is_header_unsure.then(|| {
            if self.layout.header.is_none() {
                return "has a first line that is taken for a row; --header no confirms that, and --header yes makes it the names".to_owned();
            }
            let advice = if self.layout.width == 1 { "--format lines reads plain text" } else { "--header no keeps it as a row" };
            format!("has only text, so its first line is taken for a header; --header yes confirms that, and {advice}")
        });
        let lists = self.columns.iter().zip(self.schema.fields()).find_map(|(column, field)| {
            let cell = column.might_be_list.as_ref()?;
            Some(format!(
                "has {cell} in column {:?}, which is read as one number; if it is a list, name it in --text",
                field.name()
            ))
        });
        self.text
            .warnings()
            .into_iter()
            .chain([titles, valueless, merged, header, lists].into_iter().flatten())
            .collect()
    }

    fn details(&self) -> Option<String> {
        let header = if self.layout.header.is_some() { "a header" } else { "no header" };
        let dialect = self.layout.dialect;
        let decimal = char::from(self.cell_format.decimal);
        Some(format!(
            "it is read with {header}, {dialect} and --decimal {decimal:?}; --header and --column-names say otherwise"
        ))
    }
}
