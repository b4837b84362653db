//! The stretches of documents that sequences are made of, and how they are joined.

use std::sync::Arc;

use arrow::array::{
    ArrayData, ArrayRef, BooleanArray, ListArray, RecordBatch, StructArray, UInt64Array, make_array,
};
use arrow::buffer::{MutableBuffer, OffsetBuffer};
use arrow::datatypes::Field;
use serde::{Deserialize, Serialize};

use super::tokens::data_type;
use crate::data::samples::{Samples, SortKey};
use crate::order::Key;
use crate::{Error, Result};

/// The columns of a sequence.
pub(super) const INPUT_IDS: &str = "input_ids";
pub(super) const LABELS: &str = "labels";
pub(super) const LOSS_MASK: &str = "loss_mask";
pub(super) const DOCUMENTS: &str = "documents";
/// The fields of each item of [`DOCUMENTS`], in the order of [`Segment`]'s.
pub(super) const FIELDS: [&str; 4] = ["id", "source_row", "start", "length"];

/// A chunk of sequences ends once it has this many segments or bytes of labels.
const CHUNK_SEGMENTS: usize = 1 << 16;
const CHUNK_BYTES: usize = 4 << 20;

/// The targets of one document that stand together in one sequence.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub(super) id: u64,
    pub(crate) origin: u64,
    /// The document's targets before these.
    pub(crate) start: u64,
    pub(crate) length: u64,
}

/// Segments with their tokens. A checkpoint holds those of the unfinished sequences in this form.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Segments {
    /// Each segment has the number of its sequence within the window.
    segments: Vec<(Segment, usize)>,
    /// Each segment's first input, and then its labels.
    tokens: Vec<u8>,
    width: usize,
    /// This is empty if the packing has no loss mask.
    loss_mask: Vec<bool>,
}

pub(super) struct SegmentRef<'a> {
    pub(super) segment: Segment,
    pub(super) sequence: usize,
    pub(super) first_input: &'a [u8],
    pub(super) labels: &'a [u8],
    pub(super) loss_mask: &'a [bool],
}

impl Segments {
    /// Growing by steps would copy the tokens several times, and leave holes of many sizes in the heap.
    pub(super) fn with_capacity(segments: usize, bytes: usize) -> Self {
        Self { segments: Vec::with_capacity(segments), tokens: Vec::with_capacity(bytes), ..Self::default() }
    }

    /// `more_labels` follow those of the segment.
    pub(super) fn push(&mut self, segment: &SegmentRef, more_labels: &[u8]) {
        self.width = segment.first_input.len();
        self.segments.push((segment.segment, segment.sequence));
        for bytes in [segment.first_input, segment.labels, more_labels] {
            self.tokens.extend_from_slice(bytes);
        }
        self.loss_mask.extend_from_slice(segment.loss_mask);
    }

    fn iter(&self) -> impl Iterator<Item = SegmentRef<'_>> {
        let mut tokens = &self.tokens[..];
        let mut loss_mask = &self.loss_mask[..];
        self.segments.iter().map(move |&(segment, sequence)| {
            let length = segment.length as usize;
            let own = tokens.split_off(..(length + 1) * self.width).expect("each segment has its tokens");
            let (first_input, labels) = own.split_at(self.width);
            SegmentRef {
                segment,
                sequence,
                first_input,
                labels,
                loss_mask: loss_mask.split_off(..length).unwrap_or_default(),
            }
        })
    }

    /// Returns the length of each sequence, for segments that are in the order of their sequences.
    pub(crate) fn sequence_lengths(&self) -> Vec<u64> {
        let sequences = self.segments.chunk_by(|left, right| left.1 == right.1);
        sequences.map(|segments| segments.iter().map(|(segment, _)| segment.length).sum()).collect()
    }

    /// Moves the segments of each sequence `at` into the sequence `numbers[at]`.
    pub(crate) fn renumber(&mut self, numbers: &[usize]) {
        self.segments.iter_mut().for_each(|(_, sequence)| *sequence = numbers[*sequence]);
    }

    /// Joins the segments of each sequence, in the order of `parts`. Returns chunks of consecutive sequences, which
    /// `chunk` makes of their columns, and the segments of the `unfinished` sequences, which are numbered from 0.
    pub(crate) fn join(
        parts: &[Self],
        unfinished: &[usize],
        chunk: impl Fn(RecordBatch, SortKey) -> Samples,
    ) -> Result<(Vec<Samples>, Self)> {
        let mut all: Vec<_> = parts.iter().flat_map(Self::iter).collect();
        if all.iter().any(|one| one.first_input.len() != all[0].first_input.len()) {
            return Err(Error::user(
                "some documents have tokens of another type than others; a stage must give the same types every time",
            ));
        }
        all.sort_by_key(|segment| segment.sequence);
        let mut leftovers = Self::default();
        let mut runs = Vec::<Vec<&[SegmentRef]>>::new();
        let mut run_segments = 0;
        let mut run_bytes = 0;
        for segments in all.chunk_by(|left, right| left.sequence == right.sequence) {
            let number = segments[0].sequence;
            if let Ok(sequence) = unfinished.binary_search(&number) {
                segments.iter().for_each(|segment| leftovers.push(&SegmentRef { sequence, ..*segment }, &[]));
                continue;
            }
            let follows = runs.last().is_some_and(|run| run[0][0].sequence + run.len() == number);
            if !follows || run_segments >= CHUNK_SEGMENTS || run_bytes >= CHUNK_BYTES {
                runs.push(Vec::new());
                run_segments = 0;
                run_bytes = 0;
            }
            run_segments += segments.len();
            run_bytes += segments.iter().map(|segment| segment.labels.len()).sum::<usize>();
            runs.last_mut().expect("a run was added").push(segments);
        }
        let chunks = runs.iter().map(|run| {
            let firsts = || run.iter().map(|segments| segments[0].segment);
            let ids = firsts()
                .map(|first| Key::new(first.id).with(first.start).with(first.length).bits())
                .collect();
            let samples = chunk(records(run)?, SortKey::new(run[0][0].sequence as u64));
            Ok(samples.into_sequences(ids, firsts().map(|first| first.origin).collect()))
        });
        Ok((chunks.collect::<Result<_>>()?, leftovers))
    }
}

fn records(sequences: &[&[SegmentRef]]) -> Result<RecordBatch> {
    let segments = || sequences.iter().flat_map(|segments| segments.iter());
    let width = sequences[0][0].first_input.len();
    let bytes = segments().map(|segment| segment.labels.len()).sum();
    let mut inputs = MutableBuffer::new(bytes);
    let mut labels = MutableBuffer::new(bytes);
    for segment in segments() {
        inputs.extend_from_slice(segment.first_input);
        inputs.extend_from_slice(&segment.labels[..segment.labels.len() - width]);
        labels.extend_from_slice(segment.labels);
    }
    let lengths =
        sequences.iter().map(|segments| segments.iter().map(|one| one.segment.length as usize).sum());
    let offsets = OffsetBuffer::from_lengths(lengths);
    let mut columns = Vec::new();
    for (name, tokens) in [(INPUT_IDS, inputs), (LABELS, labels)] {
        let tokens =
            ArrayData::builder(data_type(width)).len(bytes / width).add_buffer(tokens.into()).build()?;
        columns.push((name, lists(make_array(tokens), offsets.clone())?));
    }
    if !sequences[0][0].loss_mask.is_empty() {
        let flags: Vec<_> = segments().flat_map(|segment| segment.loss_mask).copied().collect();
        columns.push((LOSS_MASK, lists(Arc::new(BooleanArray::from(flags)), offsets)?));
    }
    let fields = FIELDS.into_iter().enumerate().map(|(at, name)| {
        let value = |SegmentRef { segment, .. }: &SegmentRef| {
            [segment.id, segment.origin, segment.start, segment.length][at]
        };
        (name, Arc::new(UInt64Array::from(segments().map(value).collect::<Vec<_>>())) as ArrayRef)
    });
    let documents = Arc::new(StructArray::try_from(fields.collect::<Vec<_>>())?);
    columns.push((
        DOCUMENTS,
        lists(documents, OffsetBuffer::from_lengths(sequences.iter().map(|one| one.len())))?,
    ));
    Ok(RecordBatch::try_from_iter(columns)?)
}

fn lists(items: ArrayRef, offsets: OffsetBuffer<i32>) -> Result<ArrayRef> {
    let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    Ok(Arc::new(ListArray::try_new(item, offsets, items, None)?))
}
