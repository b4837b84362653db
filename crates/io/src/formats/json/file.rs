//! A file of JSON objects as a fragment.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};

use super::arrays::RowsBuilder;
use super::inference::{Counter, Shape, Totals};
use super::records::{Ending, Layout};
use super::values::Object;
use crate::columns::NameSet;
use crate::formats::common::{NOT_UTF8, Text};
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup, first_bad_row};
use crate::limits::COLUMNS;
use crate::options::ReadOptions;
use crate::schema::leaves;
use crate::{Error, Result};

pub(crate) struct JsonFile {
    text: Text,
    layout: Layout,
    schema: SchemaRef,
    verbatim: Vec<bool>,
    /// The number of values in each block.
    values: Vec<u64>,
    first_bad: Option<usize>,
    fingerprint: u64,
}

/// What the scan finds in one block.
#[derive(Default)]
struct BlockSummary {
    shape: Shape,
    totals: Totals,
    has_bad: bool,
    ending: Ending,
}

impl BlockSummary {
    /// Returns a block's row count and its summary.
    fn of(bytes: &[u8], layout: Layout) -> (u64, Self) {
        let ending = if layout == Layout::Array { Ending::of(bytes) } else { Ending::Open };
        let mut summary = Self { ending, ..Self::default() };
        let mut rows = 0;
        for (_, line) in layout.rows(bytes) {
            rows += 1;
            // A line with damaged bytes still counts towards the types and sizes. Reading makes it a bad row.
            match Object::check(&String::from_utf8_lossy(line)) {
                Ok(object) => object.feed(Counter(&mut summary.shape, &mut summary.totals)),
                Err(_) => summary.has_bad = true,
            }
        }
        (rows, summary)
    }
}

impl JsonFile {
    pub(crate) fn open(mut text: Text, options: &ReadOptions) -> Result<Self> {
        let layout = if text.skip_opening_bracket() { Layout::Array } else { Layout::Lines };
        let mut ending = Ending::Open;
        let mut shape = Shape::default();
        let mut values = Vec::new();
        let mut first_bad = None;
        let summarise = |bytes: &[u8]| BlockSummary::of(bytes, layout);
        let fingerprint = text.scan(
            |bytes| layout.whole_rows(bytes),
            summarise,
            |block, found| {
                let is_blank = found.ending == Ending::Open && found.shape.objects == 0 && !found.has_bad;
                ending = match ending {
                    Ending::Open => found.ending,
                    Ending::Closed if is_blank => Ending::Closed,
                    _ => Ending::Trailing,
                };
                if ending == Ending::Trailing {
                    return Err(Error::data(
                        "goes on after a JSON array; write one array of objects, or an object on each line",
                    ));
                }
                shape.merge(&found.shape);
                first_bad = first_bad.or(found.has_bad.then_some(block));
                values.push(found.totals.scalars);
                if shape.size() > COLUMNS {
                    return Err(Error::data(format!(
                        "its objects have over {COLUMNS} different keys; write such maps as lists"
                    )));
                }
                Ok(())
            },
        )?;
        if layout == Layout::Array && ending == Ending::Open {
            return Err(Error::data(
                "its JSON array does not close, so it is cut short or damaged; write the file again",
            ));
        }
        let as_text = NameSet::new(&options.text_columns);
        let as_code = NameSet::new(&options.code_columns);
        let is_code = |field: &Field| as_code.contains(field.name()) && !field.data_type().is_nested();
        let as_asked = |field: &Arc<Field>| match as_text.contains(field.name()) || is_code(field) {
            true => Arc::new(Field::new(field.name(), DataType::Utf8, true)),
            false => field.clone(),
        };
        let schema = Arc::new(Schema::new(shape.fields().iter().map(as_asked).collect::<Fields>()));
        let verbatim = options.verbatim(&schema);
        let file = Self { text, layout, schema, verbatim, values, first_bad, fingerprint };
        match first_bad {
            Some(block) if shape.objects == 0 => first_bad_row(&file, block),
            _ => Ok(file),
        }
    }
}

impl Fragment for JsonFile {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        let leaves: u64 = columns.iter().map(|&at| leaves(self.schema.field(at).data_type())).sum();
        let row_groups = self.text.blocks.iter().enumerate().map(|(at, block)| {
            let bytes = (8 * self.values[at].max(block.rows * leaves)).max(block.stored_bytes());
            RowGroup { rows: block.rows, bytes, divisible: false }
        });
        row_groups.collect()
    }

    fn read(&self, columns: &[usize], group: usize, _: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        let bytes = self.text.read(group)?;
        let mut decoded = Decoded::default();
        let mut line_at = self.text.line_finder(group, &bytes);
        let (fields, verbatim): (Vec<_>, _) =
            columns.iter().map(|&at| (self.schema.fields()[at].clone(), self.verbatim[at])).unzip();
        let mut rows = RowsBuilder::new(fields.into(), verbatim);
        for (row, (offset, line)) in self.layout.rows(&bytes).enumerate() {
            let object = str::from_utf8(line).map_err(|_| NOT_UTF8.to_owned()).and_then(Object::check);
            let problem = match (rows.push(object.as_ref().ok())?, object) {
                (_, Err(problem)) => format!(" {problem}"),
                (Some((at, problem)), _) => {
                    format!(", column {:?} {problem}", self.schema.field(columns[at]).name())
                }
                (None, Ok(_)) => continue,
            };
            decoded.bad.insert(row, format!("line {}{problem}", line_at(offset)));
        }
        decoded.columns = rows.finish()?;
        Ok(decoded)
    }

    fn check(&self, _: &[usize]) -> Result<Option<usize>> {
        Ok(self.first_bad)
    }

    fn warnings(&self) -> Vec<String> {
        self.text.warnings()
    }

    fn has_optional_columns(&self) -> bool {
        true
    }
}
