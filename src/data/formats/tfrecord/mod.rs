//! TFRecord files of `tf.train.Example`. Opening reads the whole file once, and checks every checksum.
//!
//! A feature is a plain column if no row has more than one value of it, and otherwise a list. In a
//! prebatched record each feature holds the values of all its rows, one row after another.

mod column;
mod example;
mod framing;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};

use self::column::{Column, Seen};
use self::example::{Feature, features};
pub(crate) use self::framing::checksum;
use self::framing::{Frame, frames, whole_records};
use super::{Cursor, Decoded, Group, Stored, chunks};
use crate::data::limits::{COLUMNS, RECORD_BYTES};
use crate::data::storage::Blob;
use crate::{Error, Result};

pub(super) struct TfRecords {
    blob: Blob,
    batching: Batching,
    schema: SchemaRef,
    /// For each column.
    seen: Vec<(Vec<u8>, Seen)>,
    /// Each with its rows and its values' bytes.
    chunks: Vec<(Range<u64>, u64, u64)>,
    /// The compressed stream broke off, which is one more bad row after the chunks.
    broke_off: bool,
    first_bad: Option<usize>,
    fingerprint: u64,
}

pub(super) fn begins(head: &[u8]) -> bool {
    framing::length(head).is_some()
}

/// How many rows a record holds.
struct Batching {
    most: usize,
    /// Each feature's values in a row, as the first sound record has them. Empty without prebatching.
    widths: HashMap<Vec<u8>, usize>,
}

impl Batching {
    fn find(blob: &Blob, most: Option<u64>) -> Result<Self> {
        let mut batching = Self { most: most.unwrap_or(1) as usize, widths: HashMap::new() };
        let first = framing::length(&blob.read_up_to(0, 12)?).unwrap_or(0).min(RECORD_BYTES);
        let (head, mut found) =
            (blob.read_up_to(0, if most.is_some() { (3 * first).max(8 << 20) } else { 0 })?, Vec::new());
        if frames(&head).any(|frame| frame.payload.is_ok_and(|payload| features(payload, &mut found).is_ok()))
        {
            let counts = found
                .iter()
                .filter_map(|feature| Some((feature.name, feature.count().ok().filter(|&count| count > 0)?)));
            // If it is the short last record, only a feature of one value a row shows its rows.
            let common = counts.clone().fold(0, |common, (_, count)| gcd(common, count));
            let rows = if common % batching.most == 0 { batching.most } else { common };
            if rows > batching.most {
                return Err(Error::data(format!(
                    "its first record seems to hold {rows} rows; check --prebatch-size"
                )));
            }
            batching.widths = counts.map(|(name, count)| (name.to_vec(), count / rows)).collect();
        }
        Ok(batching)
    }

    /// The features of a record, with the rows that it stands for. A bad one stands for a full record.
    fn split<'a>(&self, frame: &Frame<'a>, found: &mut Vec<Feature<'a>>) -> Result<usize, String> {
        features(frame.payload.clone()?, found)?;
        let mut rows = None;
        for feature in found.iter() {
            let count = feature.count()?;
            let Some(width) = self.widths.get(feature.name).filter(|_| count > 0) else { continue };
            if count != *rows.get_or_insert(count / width) * width || count / width > self.most {
                let name = String::from_utf8_lossy(feature.name);
                return Err(format!(
                    "has {count} values of {name:?}, which has {width} a row in the first record"
                ));
            }
        }
        let rows = rows.unwrap_or(1);
        match found.iter().find(|feature| rows > 1 && feature.count().is_ok_and(|count| count % rows != 0)) {
            Some(odd) => Err(format!(
                "has values of {:?} that do not divide among its {rows} rows",
                String::from_utf8_lossy(odd.name)
            )),
            None => Ok(rows),
        }
    }
}

fn gcd(left: usize, right: usize) -> usize {
    if right == 0 { left } else { gcd(right, left % right) }
}

impl TfRecords {
    pub(super) fn open(blob: Blob, prebatch_size: Option<u64>, broke_off: bool) -> Result<Self> {
        let batching = Batching::find(&blob, prebatch_size)?;
        let scan = |bytes: &[u8]| {
            let (mut seen, mut found, mut all_rows, mut values, mut has_bad) =
                (HashMap::<_, Seen>::new(), Vec::new(), 0, 0, false);
            for frame in frames(bytes) {
                let rows = batching.split(&frame, &mut found);
                all_rows += *rows.as_ref().unwrap_or(&batching.most) as u64;
                has_bad |= rows.is_err();
                for feature in found.iter().filter(|_| rows.is_ok()) {
                    let count = feature.count().unwrap_or(0);
                    seen.entry(feature.name)
                        .or_default()
                        .add(feature.kind, count / rows.as_ref().unwrap_or(&1));
                    values += 8 * count as u64;
                }
            }
            let seen: Vec<_> = seen.into_iter().map(|(name, seen)| (name.to_vec(), seen)).collect();
            (
                seen,
                all_rows,
                values.max(bytes.len() as u64),
                has_bad,
                frames(bytes).last().is_some_and(|last| last.payload.is_err()),
            )
        };
        let (mut seen, mut chunks, mut first_bad, mut ends_badly) =
            (BTreeMap::<_, Seen>::new(), Vec::new(), None, false);
        let fingerprint = chunks::index(
            &blob,
            whole_records,
            scan,
            |range, (found, rows, bytes, has_bad, last_is_bad)| {
                found.into_iter().for_each(|(name, found)| seen.entry(name).or_default().merge(found));
                (first_bad, ends_badly) = (first_bad.or(has_bad.then_some(chunks.len())), last_is_bad);
                chunks.push((range, rows, bytes));
                match seen.len() {
                    ..=COLUMNS => Ok(()),
                    _ => Err(Error::data(format!(
                        "it has over {COLUMNS} different features; check that it is not damaged"
                    ))),
                }
            },
        )?;
        let fields =
            seen.iter().map(|(name, seen)| Field::new(String::from_utf8_lossy(name), seen.data_type(), true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let file = Self {
            blob,
            batching,
            schema,
            seen: seen.into_iter().collect(),
            chunks,
            broke_off: broke_off && !ends_badly,
            first_bad,
            fingerprint,
        };
        let all_bad = first_bad.filter(|_| file.seen.is_empty());
        super::unless_all_bad(file, all_bad)
    }
}

impl Stored for TfRecords {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn groups(&self, columns: &[usize]) -> Vec<Group> {
        let sizes =
            self.chunks.iter().map(|(_, rows, bytes)| (*rows, (*bytes).max(8 * rows * columns.len() as u64)));
        sizes
            .chain(self.broke_off.then_some((1, 0)))
            .map(|(rows, bytes)| Group { rows, bytes, divisible: false })
            .collect()
    }

    fn read(&self, columns: &[usize], group: usize, _: Range<u64>, _: &mut Cursor) -> Result<Decoded> {
        let mut built: Vec<_> = columns.iter().map(|&at| Column::new(self.seen[at].1)).collect();
        let places: HashMap<_, _> =
            columns.iter().enumerate().map(|(place, &at)| (&self.seen[at].0[..], place)).collect();
        let range =
            self.chunks.get(group).map_or(self.blob.len()..self.blob.len(), |(range, ..)| range.clone());
        let (bytes, mut bad, mut row, mut found) =
            (self.blob.read(range.clone())?, BTreeMap::new(), 0, Vec::new());
        let mut add = |start: usize, split: Result<usize, String>, found: &[Feature]| {
            let (rows, mut chosen) = (
                *split.as_ref().unwrap_or(&if bytes.is_empty() { 1 } else { self.batching.most }),
                vec![None; built.len()],
            );
            for feature in found.iter().filter(|_| split.is_ok()) {
                places.get(feature.name).into_iter().for_each(|&place| chosen[place] = Some(feature));
            }
            let mut problem = split.err();
            for ((column, feature), &at) in built.iter_mut().zip(chosen).zip(columns) {
                if !column.push(feature, rows) {
                    problem = problem.or(Some(format!(
                        "has another kind of values in {:?} than the other records",
                        self.schema.field(at).name()
                    )));
                }
            }
            if let Some(problem) = problem {
                let problem = format!(
                    "the record at byte {} {problem}; write the file again",
                    range.start + start as u64
                );
                bad.extend((row..row + rows).map(|row| (row, problem.clone())));
            }
            row += rows;
        };
        for frame in frames(&bytes) {
            add(frame.start, self.batching.split(&frame, &mut found), &found);
        }
        if bytes.is_empty() {
            add(0, Err("cannot be unpacked, nor can any after it".to_owned()), &[]);
        }
        Ok(Decoded { columns: built.into_iter().map(Column::finish).collect::<Result<_>>()?, bad })
    }

    fn check(&self, _: &[usize]) -> Result<Option<usize>> {
        Ok(self.first_bad)
    }
}
