//! JSON Lines: an object on each line, whose keys are the columns.
//!
//! Opening reads the whole file once. As in CSV, a column has the type of most of its values.

mod arrays;
mod shape;

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use serde_json::{Map, Value};

use self::arrays::build;
use self::shape::{NOT_FINITE, Shape};
use super::text::{NOT_UTF8, Tally, Text, whole_lines};
use super::{Cursor, Decoded, Group, Stored, chunks, excerpt};
use crate::data::limits::COLUMNS;
use crate::data::schema::leaves;
use crate::data::{Source, columns};
use crate::{Error, Result};

pub(super) struct JsonLines {
    text: Text,
    schema: SchemaRef,
    /// For each chunk, the values in it.
    values: Vec<u64>,
    first_bad: Option<usize>,
    fingerprint: u64,
}

/// The lines that are not blank, each with its offset.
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
    let (mut quoted, mut rest, mut in_text) = (String::new(), line, false);
    while let Some(first) = rest.chars().next() {
        let word = NOT_FINITE.iter().find(|word| !in_text && rest.starts_with(**word));
        let escaped = if first == '\\' { rest.chars().nth(1).map_or(0, char::len_utf8) } else { 0 };
        let (taken, after) = rest.split_at(word.map_or(first.len_utf8() + escaped, |word| word.len()));
        quoted.extend(if word.is_some() { ["\"", taken, "\""] } else { ["", taken, ""] });
        (rest, in_text) = (after, in_text != (first == '"'));
    }
    quoted
}

impl JsonLines {
    pub(super) fn open(mut text: Text, source: &Source) -> Result<Self> {
        if text.first_character() == Some(b'[') {
            return Err(Error::data(
                "is one JSON array; write an object on each line instead, as to_json(orient=\"records\", lines=True) does",
            ));
        }
        text.sample = bytes::Bytes::new();
        let scan = |bytes: &[u8]| {
            let (mut shape, mut rows, mut values, mut has_bad) = (Shape::default(), 0, 0, false);
            for (_, line) in lines(bytes) {
                rows += 1;
                match parse(&String::from_utf8_lossy(line)) {
                    Ok(fields) => values += shape.add(&Value::Object(fields)),
                    Err(_) => has_bad = true,
                }
            }
            (shape, rows, values, has_bad, Tally::of(bytes))
        };
        let (mut shape, mut values, mut first_bad) = (Shape::default(), Vec::new(), None);
        let fingerprint = chunks::index(
            &text.blob.clone(),
            whole_lines,
            scan,
            |range, (found, rows, count, has_bad, tally)| {
                shape.merge(&found);
                first_bad = first_bad.or(has_bad.then_some(values.len()));
                values.push(count);
                text.add_chunk(range, rows, tally);
                match shape.size() {
                    ..=COLUMNS => Ok(()),
                    _ => Err(Error::data(format!(
                        "its objects have over {COLUMNS} different keys; write such maps as lists"
                    ))),
                }
            },
        )?;
        let as_asked = |field: &Arc<Field>| match columns::any_matches(&source.text, field.name()) {
            true => Arc::new(Field::new(field.name(), DataType::Utf8, true)),
            false => field.clone(),
        };
        let schema = Arc::new(Schema::new(shape.fields().iter().map(as_asked).collect::<Fields>()));
        let file = Self { text, schema, values, first_bad, fingerprint };
        super::unless_all_bad(file, first_bad.filter(|_| shape.objects == 0))
    }
}

impl Stored for JsonLines {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn groups(&self, columns: &[usize]) -> Vec<Group> {
        let leaves: u64 = columns.iter().map(|&at| leaves(self.schema.field(at).data_type())).sum();
        let groups = self.text.chunks.iter().enumerate().map(|(at, chunk)| {
            let bytes = (8 * self.values[at].max(chunk.rows * leaves)).max(self.text.chunk_bytes(at));
            Group { rows: chunk.rows, bytes, divisible: false }
        });
        groups.collect()
    }

    fn read(&self, columns: &[usize], group: usize, _: Range<u64>, _: &mut Cursor) -> Result<Decoded> {
        let (bytes, mut decoded, mut rows, mut offsets) =
            (self.text.read(group)?, Decoded::default(), Vec::new(), Vec::new());
        for (row, (offset, line)) in lines(&bytes).enumerate() {
            let object =
                self.text.decode(line).ok_or_else(|| NOT_UTF8.to_owned()).and_then(|line| parse(&line));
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
