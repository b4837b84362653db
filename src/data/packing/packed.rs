//! Reads packed sequences: as tensors for the model, and as sums for the audit.

use arrow::array::AsArray;
use arrow::datatypes::{DataType, UInt64Type};
use epochflow_io::schema::cast_strictly;
use tch::Tensor;

use super::segments::{DOCUMENTS, FIELDS, INPUT_IDS, LABELS, LOSS_MASK, Segment};
use super::tokens::{TokenColumn, TokenSum};
use crate::data::samples::Samples;
use crate::device::{long_tensor, upload};
use crate::{Error, ErrorKind, Result};

/// PyTorch's cross-entropy leaves out a target of this value.
pub(crate) const IGNORED: i64 = -100;

/// The tensors of [packed](crate::Pipeline::pack) sequences. Each is `[rows, length]`, where `length` is that of the
/// longest of these rows.
#[derive(Debug)]
#[non_exhaustive]
pub struct Packed {
    /// The model's inputs, with 0 in the padding.
    pub input_ids: Tensor,
    /// The token that follows each input, or -100 outside the mask. They are shifted already.
    #[doc(alias = "targets")]
    pub labels: Tensor,
    /// This is true for the labels that count in the loss.
    pub loss_mask: Tensor,
    /// Each input's position, from 0 wherever a document begins or goes on in the sequence.
    pub position_ids: Tensor,
    /// Each input's document, counted from 0 within the sequence, or -1 in the padding. As the mask of
    /// [`Attention`](crate::nn::Attention), it keeps the documents apart.
    #[doc(alias("segment_ids", "cu_seqlens"))]
    pub document_ids: Tensor,
}

/// The column of each sequence's segments.
struct SegmentColumn<'a> {
    offsets: &'a [i32],
    fields: [&'a [u64]; 4],
}

impl<'a> SegmentColumn<'a> {
    fn of(samples: &'a Samples) -> Result<Self> {
        let read = || {
            let lists = samples.records().column_by_name(DOCUMENTS)?.as_list_opt::<i32>()?;
            let items = lists.values().as_struct_opt()?;
            let field =
                |name| Some(&items.column_by_name(name)?.as_primitive_opt::<UInt64Type>()?.values()[..]);
            let [id, origin, start, length] = FIELDS.map(field);
            Some(Self { offsets: lists.value_offsets(), fields: [id?, origin?, start?, length?] })
        };
        read().ok_or_else(|| Error::user(format!("the samples lack the column {DOCUMENTS:?} of packed sequences; call pack, and keep its columns in later stages")))
    }

    fn row(&self, row: usize) -> impl ExactSizeIterator<Item = Segment> {
        (self.offsets[row] as usize..self.offsets[row + 1] as usize).map(|at| {
            let [id, origin, start, length] = self.fields.map(|field| field[at]);
            Segment { id, origin, start, length }
        })
    }
}

impl Samples {
    /// Returns the tensors of sequences that [`Pipeline::pack`](crate::Pipeline::pack) has made.
    pub fn packed(&self) -> Result<Packed> {
        let segments = SegmentColumn::of(self)?;
        let columns = [TokenColumn::new(self, INPUT_IDS, 0)?, TokenColumn::new(self, LABELS, 0)?];
        let length = (0..self.len()).map(|row| columns[1].range(row).len()).fold(1, usize::max);
        for row in 0..self.len() {
            let packed: u64 = segments.row(row).map(|segment| segment.length).sum();
            let mut lengths = columns.iter().map(|column| column.range(row).len());
            if let Some(found) = lengths.find(|&found| found as u64 != packed) {
                return Err(self.changed_length(row, found, packed));
            }
        }
        let tensor = |fill: &dyn Fn(&mut [i64]) -> Result<()>| {
            upload(long_tensor(&[self.len() as i64, length as i64], fill)?, self.device())
        };
        let tokens = |column: &TokenColumn, padding: i64, values: &mut [i64]| {
            for (row, places) in values.chunks_mut(length).enumerate() {
                let (own, rest) = places.split_at_mut(column.range(row).len());
                column.row(row).widen_into(own);
                rest.fill(padding);
            }
        };
        let by_segment = |padding: i64, fill: fn(&mut [i64], i64)| {
            tensor(&|values| {
                for (row, mut places) in values.chunks_mut(length).enumerate() {
                    for (document, segment) in (0..).zip(segments.row(row)) {
                        fill(
                            places.split_off_mut(..segment.length as usize).expect("the lengths agree"),
                            document,
                        );
                    }
                    places.fill(padding);
                }
                Ok(())
            })
        };
        let labels = tensor(&|values| {
            tokens(&columns[1], IGNORED, values);
            self.ignore_masked(values, length)
        })?;
        Ok(Packed {
            input_ids: tensor(&|values| {
                tokens(&columns[0], 0, values);
                Ok(())
            })?,
            loss_mask: labels.f_ne(IGNORED)?,
            labels,
            position_ids: by_segment(0, |places, _| {
                places.iter_mut().zip(0..).for_each(|(place, at)| *place = at)
            })?,
            document_ids: by_segment(-1, <[i64]>::fill)?,
        })
    }

    fn ignore_masked(&self, labels: &mut [i64], length: usize) -> Result<()> {
        if self.records().column_by_name(LOSS_MASK).is_none() {
            return Ok(());
        }
        self.expect_equal_lengths(LABELS, LOSS_MASK)?;
        let (flags, lengths) = self.lists(LOSS_MASK)?;
        let flags = cast_strictly(&flags, &DataType::Boolean)?;
        let places = labels.chunks_mut(length).zip(lengths).flat_map(|(row, own)| &mut row[..own]);
        places
            .zip(flags.as_boolean().values())
            .filter(|(_, counts)| !counts)
            .for_each(|(label, _)| *label = IGNORED);
        Ok(())
    }

    fn changed_length(&self, row: usize, found: usize, packed: u64) -> Error {
        let problem = format!(
            "the audit of epoch {} failed: a sequence that begins here has {found} tokens, and {packed} were packed; \
             a stage after pack must keep every token",
            self.epoch()
        );
        Error::new(ErrorKind::Audit, problem).at_row(self.identity(row).1)
    }

    /// Returns the sums of the labels that each segment has now, so that the audit sees what a stage has changed.
    pub(crate) fn token_sums(&self) -> Result<Vec<TokenSum>> {
        let segments = SegmentColumn::of(self)?;
        let labels = TokenColumn::new(self, LABELS, 0)?;
        let mut sums = Vec::new();
        for row in 0..self.len() {
            let mut start = 0;
            let count = segments.row(row).len();
            for (at, segment) in segments.row(row).enumerate() {
                let end = if at + 1 == count { usize::MAX } else { start + segment.length as usize };
                let tokens = labels.row(row).slice(std::mem::replace(&mut start, end)..end);
                let checksum = tokens.checksum(segment.id, segment.start);
                sums.push(TokenSum { origin: segment.origin, count: tokens.len() as u64, checksum });
            }
        }
        Ok(sums)
    }

    /// Returns each row's source rows, each with its first target and its count of targets. Both are 0 unless the
    /// rows are sequences.
    pub(crate) fn source_rows(&self) -> Result<Vec<Vec<[u64; 3]>>> {
        if !self.is_packed() {
            return Ok((0..self.len()).map(|row| vec![[self.identity(row).1, 0, 0]]).collect());
        }
        let segments = SegmentColumn::of(self)?;
        let row =
            |row| segments.row(row).map(|segment| [segment.origin, segment.start, segment.length]).collect();
        Ok((0..self.len()).map(row).collect())
    }
}
