//! A JSON Lines file as a fragment.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use serde_json::{Map, Value};

use super::arrays::build;
use super::inference::{NOT_FINITE, Shape};
use crate::errors::excerpt;
use crate::formats::common::{NOT_UTF8, Text, whole_lines};
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup, first_bad_row};
use crate::limits::COLUMNS;
use crate::options::ReadOptions;
use crate::schema::leaves;
use crate::{Error, Result, columns};

pub(crate) struct JsonLinesFile {
    text: Text,
    schema: SchemaRef,
    /// The number of values in each block.
    values: Vec<u64>,
    first_bad: Option<usize>,
    fingerprint: u64,
}

/// Returns the lines that are not blank, each with its offset.
fn lines(bytes: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut start = 0;
    let ends = memchr::memchr2_iter(b'\n', b'\r', bytes).chain([bytes.len()]);
    ends.map(move |end| (start, bytes[std::mem::replace(&mut start, end + 1)..end].trim_ascii()))
        .filter(|(_, line)| !line.is_empty())
}

fn parse(line: &str) -> Result<Map<String, Value>, String> {
    let problem = match serde_json::from_str(line)
        .or_else(|cause| serde_json::from_str(&quote_not_finite(line)).map_err(|_| cause))
    {
        Ok(Value::Object(fields)) => return Ok(fields),
        Ok(_) => "it is another kind of value".to_owned(),
        Err(cause) => cause.to_string().replace("at line 1 column", "at byte"),
    };
    Err(format!("is not a JSON object ({problem}): {}; write one object on each line", excerpt(line)))
}

fn quote_not_finite(line: &str) -> String {
    let mut quoted = String::new();
    let mut rest = line;
    let mut in_text = false;
    while let Some(first) = rest.chars().next() {
        let word = NOT_FINITE.iter().find(|word| !in_text && rest.starts_with(**word));
        let escaped = if first == '\\' { rest.chars().nth(1).map_or(0, char::len_utf8) } else { 0 };
        let (taken, after) = rest.split_at(word.map_or(first.len_utf8() + escaped, |word| word.len()));
        quoted.extend(if word.is_some() { ["\"", taken, "\""] } else { ["", taken, ""] });
        rest = after;
        in_text = in_text != (first == '"');
    }
    quoted
}

/// What the scan finds in one block.
#[derive(Default)]
struct BlockSummary {
    shape: Shape,
    values: u64,
    has_bad: bool,
}

impl BlockSummary {
    /// Returns a block's row count and its summary.
    fn of(bytes: &[u8]) -> (u64, Self) {
        let mut summary = Self::default();
        let mut rows = 0;
        for (_, line) in lines(bytes) {
            rows += 1;
            // A line with damaged bytes still counts towards the types and sizes. Reading makes it a bad row.
            match parse(&String::from_utf8_lossy(line)) {
                Ok(fields) => summary.values += summary.shape.add(&Value::Object(fields)),
                Err(_) => summary.has_bad = true,
            }
        }
        (rows, summary)
    }
}

impl JsonLinesFile {
    pub(crate) fn open(mut text: Text, options: &ReadOptions) -> Result<Self> {
        if text.first_character() == Some(b'[') {
            return Err(Error::data(
                "is one JSON array; write an object on each line instead, as to_json(orient=\"records\", lines=True) does",
            ));
        }
        let mut shape = Shape::default();
        let mut values = Vec::new();
        let mut first_bad = None;
        let fingerprint = text.scan(whole_lines, BlockSummary::of, |block, found| {
            shape.merge(&found.shape);
            first_bad = first_bad.or(found.has_bad.then_some(block));
            values.push(found.values);
            if shape.size() > COLUMNS {
                return Err(Error::data(format!(
                    "its objects have over {COLUMNS} different keys; write such maps as lists"
                )));
            }
            Ok(())
        })?;
        let as_asked = |field: &Arc<Field>| match columns::any_matches(&options.text_columns, field.name()) {
            true => Arc::new(Field::new(field.name(), DataType::Utf8, true)),
            false => field.clone(),
        };
        let schema = Arc::new(Schema::new(shape.fields().iter().map(as_asked).collect::<Fields>()));
        let file = Self { text, schema, values, first_bad, fingerprint };
        match first_bad {
            Some(block) if shape.objects == 0 => first_bad_row(&file, block),
            _ => Ok(file),
        }
    }
}

impl Fragment for JsonLinesFile {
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
        let mut rows = Vec::new();
        let mut offsets = Vec::new();
        for (row, (offset, line)) in lines(&bytes).enumerate() {
            let object = str::from_utf8(line).map_err(|_| NOT_UTF8.to_owned()).and_then(parse);
            rows.push(object.map(Value::Object).unwrap_or_else(|problem| {
                decoded.bad.insert(row, format!(" {problem}"));
                Value::Null
            }));
            offsets.push(offset);
        }
        for field in columns.iter().map(|&at| self.schema.field(at)) {
            let values: Vec<_> = rows.iter().map(|object| &object[field.name()]).enumerate().collect();
            decoded.columns.push(build(field.data_type(), &values, &mut |row, value, expected| {
                let value = excerpt(&value.as_str().map_or_else(|| value.to_string(), str::to_owned));
                decoded.bad.entry(row).or_insert_with(|| {
                    format!(", column {:?} has {value}, which is not {expected}; mend it", field.name())
                });
            })?);
        }
        let mut line = self.text.line_finder(group, &bytes);
        decoded
            .bad
            .iter_mut()
            .for_each(|(&row, problem)| *problem = format!("line {}{problem}", line(offsets[row])));
        Ok(decoded)
    }

    fn check(&self, _: &[usize]) -> Result<Option<usize>> {
        Ok(self.first_bad)
    }

    fn warnings(&self) -> Vec<String> {
        self.text.warnings()
    }
}
