//! Tells every worker which rows all workers have at a timestamp, once it is complete.
//!
//! Only counts travel. The order is that of the chunks' sort keys, never that of arrival, so stages
//! may drop, add and move rows. It holds each timestamp's rows until the frontier has passed it.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::Operator;

use super::stash::{Stash, earliest};
use super::stream::{SampleStream, Time};
use crate::Samples;
use crate::data::SortKey;

/// A chunk costs some kilobytes beside its values, so the chunks of single images or tiny files are joined.
const MOST_COALESCED_ROWS: usize = 16;
const MOST_COALESCED_BYTES: usize = 32 << 10;
const CHUNKS_TO_COALESCE: usize = 256;

/// The rows of one timestamp that has at least one.
#[derive(Default)]
pub(super) struct RowCounts {
    pub(super) time: Time,
    pub(super) rows: u64,
    /// The rank of the worker that has each chunk, in order. No chunk is empty.
    pub(super) ranks: Vec<usize>,
    /// The lengths that were measured of each chunk, in order.
    pub(super) lengths: Vec<Vec<u64>>,
    /// The [spot check](Samples::spot_check) of all rows, if that was measured.
    pub(super) spot_check: [u64; 2],
    /// This worker's chunks, in order.
    pub(super) own: Vec<Chunk>,
}

pub(super) struct Chunk {
    /// How many chunks come before this one.
    pub(super) index: usize,
    /// Where its rows stand among those of all workers. Only a chunk that was coalesced from several has several ranges.
    pub(super) ranges: Vec<Range<u64>>,
    pub(super) samples: Samples,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct ChunkSize {
    sort_key: SortKey,
    /// The first id orders the parts of a chunk that an operator has split.
    first_id: u64,
    rows: u64,
    rank: usize,
}

impl ChunkSize {
    fn of(samples: &Samples, rank: usize) -> Self {
        Self { sort_key: samples.sort_key, first_id: samples.ids()[0], rows: samples.len() as u64, rank }
    }
}

/// What all workers learn of a chunk, besides its size.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Measured {
    pub(super) lengths: Vec<u64>,
    pub(super) spot_check: [u64; 2],
}

#[derive(Default)]
struct Received {
    /// Each has the sizes of the chunks that it holds.
    own: Vec<(Samples, Vec<ChunkSize>)>,
    small: Vec<Samples>,
    sizes: Vec<(ChunkSize, Measured)>,
}

type Addressed = (usize, ChunkSize, Measured);

pub(super) fn count_rows(stream: SampleStream<'_>) -> StreamVec<'_, Time, RowCounts> {
    count_and_measure(stream, |_| Measured::default())
}

/// Also joins small chunks while they wait.
pub(super) fn count_and_coalesce(stream: SampleStream<'_>) -> StreamVec<'_, Time, RowCounts> {
    count(stream, true, Box::new(|_| Measured::default()))
}

/// Also tells every worker what `measure` gives for each chunk.
pub(super) fn count_and_measure(
    stream: SampleStream<'_>,
    measure: impl Fn(&Samples) -> Measured + 'static,
) -> StreamVec<'_, Time, RowCounts> {
    count(stream, false, Box::new(measure))
}

type Measure = Box<dyn Fn(&Samples) -> Measured>;

fn count(stream: SampleStream<'_>, coalesces: bool, measure: Measure) -> StreamVec<'_, Time, RowCounts> {
    let rank = stream.scope().index();
    let peers = stream.scope().peers();
    let sizes: StreamVec<Time, Addressed> = stream.clone().unary(Pipeline, "Count", |_, _| {
        move |input, output| {
            input.for_each(|message, chunks| {
                let sizes = chunks
                    .iter()
                    .filter(|chunk| !chunk.is_empty())
                    .map(|chunk| (ChunkSize::of(chunk, rank), measure(chunk)));
                let addressed = sizes
                    .flat_map(|(size, measured)| (0..peers).map(move |peer| (peer, size, measured.clone())));
                output.session(&message).give_iterator(addressed);
                chunks.clear();
            });
        }
    });

    let to_peer = Exchange::new(|(peer, ..): &Addressed| *peer as u64);
    stream.binary_frontier(sizes, Pipeline, to_peer, "RowCounts", |_, _| {
        let mut stash = Stash::<Received>::new();
        move |(chunks, chunks_frontier), (sizes, sizes_frontier), output| {
            chunks.for_each(|message, chunks| {
                let received = stash.at(&message);
                chunks
                    .drain(..)
                    .filter(|chunk| !chunk.is_empty())
                    .for_each(|chunk| received.add(chunk, rank, coalesces));
            });
            sizes.for_each(|message, sizes| {
                stash.at(&message).sizes.extend(sizes.drain(..).map(|(_, size, measured)| (size, measured)))
            });
            let open = earliest(chunks_frontier).min(earliest(sizes_frontier));
            while let Some((time, received)) = stash.pop_before(open) {
                if !received.sizes.is_empty() {
                    output.session(&time).give_container(&mut vec![received.count(*time, rank)]);
                }
            }
        }
    })
}

impl Received {
    fn add(&mut self, chunk: Samples, rank: usize, coalesces: bool) {
        if !(coalesces
            && chunk.len() <= MOST_COALESCED_ROWS
            && chunk.records().get_array_memory_size() <= MOST_COALESCED_BYTES)
        {
            return self.keep(chunk, rank);
        }
        self.small.push(chunk);
        if self.small.len() == CHUNKS_TO_COALESCE {
            let chunks = std::mem::take(&mut self.small);
            match Samples::concat(&chunks.iter().collect::<Vec<_>>()) {
                Ok(joined) => {
                    self.own.push((joined, chunks.iter().map(|chunk| ChunkSize::of(chunk, rank)).collect()))
                }
                // The shuffle reports chunks that do not fit together.
                Err(_) => chunks.into_iter().for_each(|chunk| self.keep(chunk, rank)),
            }
        }
    }

    fn keep(&mut self, chunk: Samples, rank: usize) {
        let size = ChunkSize::of(&chunk, rank);
        self.own.push((chunk, vec![size]));
    }

    fn count(mut self, time: Time, rank: usize) -> RowCounts {
        std::mem::take(&mut self.small).into_iter().for_each(|chunk| self.keep(chunk, rank));
        let Self { own, mut sizes, .. } = self;
        sizes.sort_unstable_by(|left, right| (left.0, &left.1.lengths).cmp(&(right.0, &right.1.lengths)));
        let ids = sizes.iter().fold(0_u64, |sum, (_, measured)| sum.wrapping_add(measured.spot_check[0]));
        let spot_check = [ids, sizes[0].1.spot_check[1]];
        let (sizes, lengths): (Vec<_>, Vec<_>) =
            sizes.into_iter().map(|(size, measured)| (size, measured.lengths)).unzip();
        let mut rows = 0;
        let mut starts = Vec::with_capacity(sizes.len());
        for size in &sizes {
            starts.push(rows);
            rows += size.rows;
        }
        // An operator may have repeated a chunk, and each copy needs a place of its own.
        let mut copies = vec![0_u32; sizes.len()];
        let mut index_of = |size: &ChunkSize| {
            let first = sizes.partition_point(|other| other < size);
            copies[first] += 1;
            first + copies[first] as usize - 1
        };
        let place = |(samples, parts): (Samples, Vec<ChunkSize>)| {
            let indices: Vec<_> = parts.iter().map(&mut index_of).collect();
            let ranges =
                indices.iter().map(|&index| starts[index]..starts[index] + sizes[index].rows).collect();
            Chunk { index: indices[0], ranges, samples }
        };
        let mut own: Vec<_> = own.into_iter().map(place).collect();
        own.sort_by_key(|chunk| chunk.index);
        RowCounts {
            time,
            rows,
            ranks: sizes.iter().map(|size| size.rank).collect(),
            lengths,
            spot_check,
            own,
        }
    }
}
