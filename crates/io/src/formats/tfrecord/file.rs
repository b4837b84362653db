//! A TFRecord file as a fragment.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};

use super::batching::Batching;
use super::column::{ColumnBuilder, FeatureCounts};
use super::example::Feature;
use super::framing::{frames, whole_records};
use crate::formats::common::scan::scan;
use crate::fragment::{Decoded, Fragment, ReadState, RowGroup, first_bad_row};
use crate::limits::COLUMNS;
use crate::storage::Blob;
use crate::{Error, Result};

pub(crate) struct TfRecordFile {
    blob: Blob,
    batching: Batching,
    schema: SchemaRef,
    /// The name and the counts of each column's feature.
    features: Vec<(Vec<u8>, FeatureCounts)>,
    blocks: Vec<Block>,
    /// Whether the compressed stream broke off, which makes one more bad row after the blocks.
    broke_off: bool,
    first_bad: Option<usize>,
    fingerprint: u64,
}

struct Block {
    range: Range<u64>,
    rows: u64,
    decoded_bytes: u64,
}

/// What the scan finds in one block.
#[derive(Default)]
struct BlockSummary {
    features: Vec<(Vec<u8>, FeatureCounts)>,
    rows: u64,
    values: u64,
    has_bad: bool,
    ends_badly: bool,
}

impl BlockSummary {
    fn of(bytes: &[u8], batching: &Batching) -> Self {
        let mut summary = Self::default();
        let mut counts = HashMap::<_, FeatureCounts>::new();
        let mut found = Vec::new();
        for frame in frames(bytes) {
            summary.ends_badly = frame.payload.is_err();
            let Ok(rows) = batching.split(&frame, &mut found) else {
                summary.rows += batching.most as u64;
                summary.has_bad = true;
                continue;
            };
            summary.rows += rows as u64;
            for feature in &found {
                let count = feature.count().unwrap_or(0);
                counts.entry(feature.name).or_default().add(feature.kind, count / rows);
                summary.values += count as u64;
            }
        }
        summary.features = counts.into_iter().map(|(name, counts)| (name.to_vec(), counts)).collect();
        summary
    }
}

impl TfRecordFile {
    pub(crate) fn open(blob: Blob, prebatch_size: Option<u64>, broke_off: bool) -> Result<Self> {
        let batching = Batching::find(&blob, prebatch_size)?;
        let mut features = BTreeMap::<_, FeatureCounts>::new();
        let mut blocks = Vec::new();
        let mut first_bad = None;
        let mut ends_badly = false;
        let merge = |range: Range<u64>, found: BlockSummary| {
            for (name, counts) in found.features {
                features.entry(name).or_default().merge(counts);
            }
            first_bad = first_bad.or(found.has_bad.then_some(blocks.len()));
            ends_badly = found.ends_badly;
            let decoded_bytes = (8 * found.values).max(range.end - range.start);
            blocks.push(Block { range, rows: found.rows, decoded_bytes });
            if features.len() > COLUMNS {
                return Err(Error::data(format!(
                    "it has over {COLUMNS} different features; check that it is not damaged"
                )));
            }
            Ok(())
        };
        let fingerprint = scan(&blob, whole_records, |bytes| BlockSummary::of(&bytes, &batching), merge)?;
        let fields = features
            .iter()
            .map(|(name, counts)| Field::new(String::from_utf8_lossy(name), counts.data_type(), true));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let file = Self {
            blob,
            batching,
            schema,
            features: features.into_iter().collect(),
            blocks,
            broke_off: broke_off && !ends_badly,
            first_bad,
            fingerprint,
        };
        match first_bad {
            Some(block) if file.features.is_empty() => first_bad_row(&file, block),
            _ => Ok(file),
        }
    }
}

impl Fragment for TfRecordFile {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn row_groups(&self, columns: &[usize]) -> Vec<RowGroup> {
        let sizes = self
            .blocks
            .iter()
            .map(|block| (block.rows, block.decoded_bytes.max(8 * block.rows * columns.len() as u64)));
        sizes
            .chain(self.broke_off.then_some((1, 0)))
            .map(|(rows, bytes)| RowGroup { rows, bytes, divisible: false })
            .collect()
    }

    fn read(&self, columns: &[usize], group: usize, _: Range<u64>, _: &mut ReadState) -> Result<Decoded> {
        let mut built: Vec<_> = columns.iter().map(|&at| ColumnBuilder::new(self.features[at].1)).collect();
        let indices: HashMap<_, _> =
            columns.iter().enumerate().map(|(index, &at)| (&self.features[at].0[..], index)).collect();
        let range =
            self.blocks.get(group).map_or(self.blob.len()..self.blob.len(), |block| block.range.clone());
        let bytes = self.blob.read(range.clone())?;
        let mut bad = BTreeMap::new();
        let mut row = 0;
        let mut found = Vec::new();
        let mut add = |start: usize, split: Result<usize, String>, found: &[Feature]| {
            let rows = *split.as_ref().unwrap_or(&if bytes.is_empty() { 1 } else { self.batching.most });
            let mut chosen = vec![None; built.len()];
            if split.is_ok() {
                for feature in found {
                    if let Some(&index) = indices.get(feature.name) {
                        chosen[index] = Some(feature);
                    }
                }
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
        Ok(Decoded { columns: built.into_iter().map(ColumnBuilder::finish).collect::<Result<_>>()?, bad })
    }

    fn check(&self, _: &[usize]) -> Result<Option<usize>> {
        Ok(self.first_bad)
    }
}
