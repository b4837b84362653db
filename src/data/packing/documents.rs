//! Decides which targets of each document are packed, and cuts them into segments.

use std::num::Wrapping;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, UInt64Type};
use epochflow_io::nesting::rows_with_nulls;
use epochflow_io::schema::cast_strictly;

use super::segments::{Segment, SegmentRef, Segments};
use super::settings::Packing;
use super::tokens::{TokenColumn, TokenSum, Tokens};
use crate::Result;
use crate::data::arrays::{NULL, RejectedRows};
use crate::data::manifest::Manifest;
use crate::data::samples::{RowKind, Samples};
use crate::data::too_long::TooLong;

/// The columns of measured documents. The last two give the range of targets to pack, in which the end token
/// follows the document's own.
const TOKENS: &str = "tokens";
const LOSS_MASK: &str = "loss_mask";
const SPAN: [&str; 2] = ["start", "end"];

/// A chunk of documents, and a cursor in the targets that are to be packed.
pub(crate) struct Documents<'a> {
    samples: &'a Samples,
    packing: &'a Packing,
    tokens: TokenColumn,
    loss_mask: Option<BooleanBuffer>,
    spans: Vec<Range<u64>>,
    row: usize,
}

/// Documents with the range of each that is to be packed.
pub(crate) struct Measured {
    pub(crate) samples: Samples,
    /// The rows that the rule for long documents rejects. Their ranges are empty.
    pub(crate) rejected: RejectedRows,
    /// The first row that was cut or left out, and a warning about it.
    pub(crate) too_long: Option<(usize, String)>,
    /// The tokens that this rule has cut.
    pub(crate) cut: Vec<TokenSum>,
}

impl Packing {
    pub(crate) fn rows_with_nulls(&self, samples: &Samples) -> Result<RejectedRows> {
        let mut rejected = RejectedRows::default();
        for name in [&self.column].into_iter().chain(&self.loss_mask) {
            let nulls = rows_with_nulls(samples.column(name)?);
            rejected.bad.extend(nulls.into_iter().map(|row| (row, format!("column {name:?} {NULL}"))));
        }
        Ok(rejected)
    }

    /// Applies the rule for long documents, and then takes the part that a mixture has drawn.
    pub(crate) fn measure(&self, samples: &Samples, manifest: &Manifest) -> Result<Measured> {
        let mut rejected = RejectedRows::default();
        let mut too_long = None;
        // Each document has its count of targets, and how many of them the rule keeps.
        let mut counts = Vec::with_capacity(samples.len());
        for (row, tokens) in samples.lengths(&self.column)?.into_iter().enumerate() {
            let may_be_part = samples.lineage.kind == RowKind::Source;
            let (begins, ends) =
                if may_be_part { manifest.document_edges(samples.identity(row).1) } else { (true, true) };
            let targets = tokens as u64 + u64::from(ends);
            if self.too_long == TooLong::Split || (begins && ends && targets <= self.length) {
                counts.push((targets, targets));
                continue;
            }
            let more = if begins && ends { "" } else { "over " };
            let excess = format!("{more}{targets} tokens with its end, and the limit is {}", self.length);
            too_long =
                too_long.or(self.too_long.apply(row, excess, &mut rejected).map(|warning| (row, warning)));
            counts.push((
                targets,
                if begins && self.too_long == TooLong::Truncate { self.length.min(targets) } else { 0 },
            ));
        }
        let (spans, cut) = self.drawn_spans(samples, &counts);
        Ok(Measured { samples: self.with_spans(samples, &spans)?, rejected, too_long, cut })
    }

    /// Each token belongs to one draw of its block, and so does what was cut of each document.
    fn drawn_spans(&self, samples: &Samples, counts: &[(u64, u64)]) -> (Vec<[u64; 2]>, Vec<TokenSum>) {
        let total = counts.iter().map(|(_, kept)| kept).sum();
        let drawn = samples.lineage.drawn;
        let [from, to] = drawn.map_or([0, total], |drawn| drawn.of(total));
        let is_last_draw = drawn.is_none_or(|drawn| drawn.end == drawn.whole);
        let unit = if self.best_fit { self.length } else { 1 };
        let mut position = 0;
        let mut spans = Vec::with_capacity(counts.len());
        let mut cut = Vec::new();
        for (row, &(targets, kept)) in counts.iter().enumerate() {
            spans.push([from, to].map(|edge| edge.saturating_sub(position).next_multiple_of(unit).min(kept)));
            if kept < targets && position >= from && (position < to || is_last_draw) {
                cut.push(TokenSum {
                    origin: samples.identity(row).1,
                    count: targets - kept,
                    checksum: Wrapping(0),
                });
            }
            position += kept;
        }
        (spans, cut)
    }

    fn with_spans(&self, samples: &Samples, spans: &[[u64; 2]]) -> Result<Samples> {
        let mut columns = vec![(TOKENS, samples.column(&self.column)?.clone())];
        if let Some(mask) = &self.loss_mask {
            samples.expect_equal_lengths(&self.column, mask)?;
            columns.push((LOSS_MASK, samples.column(mask)?.clone()));
        }
        let edges = |at: usize| {
            Arc::new(UInt64Array::from_iter_values(spans.iter().map(|span| span[at]))) as ArrayRef
        };
        columns.extend([(SPAN[0], edges(0)), (SPAN[1], edges(1))]);
        samples.replace_records(RecordBatch::try_from_iter(columns)?)
    }
}

fn spans(measured: &Samples) -> impl Iterator<Item = Range<u64>> {
    let [starts, ends] = SPAN.map(|name| measured.records()[name].as_primitive::<UInt64Type>().values());
    starts.iter().zip(ends).map(|(&start, &end)| start..end)
}

impl<'a> Documents<'a> {
    /// `samples` must be [measured](Packing::measure).
    pub(crate) fn new(samples: &'a Samples, packing: &'a Packing) -> Result<Self> {
        let flags = |_| -> Result<_> {
            Ok(cast_strictly(&samples.lists(LOSS_MASK)?.0, &DataType::Boolean)?.as_boolean().values().clone())
        };
        let named = samples.replace_records(RecordBatch::try_from_iter([(
            &packing.column,
            samples.records()[TOKENS].clone(),
        )])?)?;
        Ok(Self {
            tokens: TokenColumn::new(&named, &packing.column, packing.start_token.max(packing.end_token))?,
            loss_mask: packing.loss_mask.as_ref().map(flags).transpose()?,
            spans: spans(samples).collect(),
            samples,
            packing,
            row: 0,
        })
    }

    /// Returns the lengths that the layout needs of measured documents. Concatenation needs only their sum.
    pub(crate) fn items(samples: &Samples, packing: &Packing) -> Vec<u64> {
        let lengths = spans(samples).map(|span| span.end - span.start);
        if packing.best_fit { lengths.collect() } else { vec![lengths.sum()] }
    }

    /// Returns the audit's sums of the targets that are to be packed.
    pub(crate) fn sums(&self) -> impl Iterator<Item = TokenSum> {
        let end_token = self.packing.end_token.to_le_bytes();
        self.spans.iter().enumerate().filter(|(_, span)| !span.is_empty()).map(move |(row, span)| {
            let (id, origin) = self.samples.identity(row);
            let tokens = self.tokens.row(row);
            let mut checksum = tokens.slice(span.start as usize..span.end as usize).checksum(id, span.start);
            if span.end > tokens.len() as u64 {
                checksum += Tokens { bytes: &end_token, width: 4 }.checksum(id, tokens.len() as u64);
            }
            TokenSum { origin, count: span.end - span.start, checksum }
        })
    }

    /// Returns empty segments with room for so many `pieces` of `tokens` in all.
    pub(crate) fn room_for(&self, pieces: usize, tokens: u64) -> Segments {
        let segments = pieces + self.spans.len().min(tokens as usize);
        Segments::with_capacity(segments, (tokens as usize + segments) * self.tokens.width)
    }

    /// Moves the next `len` targets into `segments`, for the sequence of this number.
    pub(crate) fn take(&mut self, mut len: u64, sequence: usize, segments: &mut Segments) {
        let width = self.tokens.width;
        let [start_token, end_token] =
            [self.packing.start_token, self.packing.end_token].map(u32::to_le_bytes);
        while len > 0 {
            self.row += self.spans[self.row..].iter().take_while(|span| span.is_empty()).count();
            let span = &mut self.spans[self.row];
            let start = span.start as usize;
            let length = len.min(span.end - span.start) as usize;
            span.start += length as u64;
            len -= length as u64;

            let (id, origin) = self.samples.identity(self.row);
            let tokens = self.tokens.row(self.row);
            let own = tokens.slice(start..start + length);
            let first = self.tokens.range(self.row).start + start;
            let mut loss_mask = Vec::new();
            if let Some(flags) = &self.loss_mask {
                loss_mask.extend((0..length).map(|at| at >= own.len() || flags.value(first + at)));
            }
            let segment = SegmentRef {
                segment: Segment { id, origin, start: start as u64, length: length as u64 },
                sequence,
                first_input: if start == 0 {
                    &start_token[..width]
                } else {
                    tokens.slice(start - 1..start).bytes
                },
                labels: own.bytes,
                loss_mask: &loss_mask,
            };
            segments.push(&segment, &end_token[..width * (length - own.len())]);
        }
    }
}
