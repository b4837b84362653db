//! Tells every worker which rows all workers have at a timestamp, once it is complete.
//!
//! Only counts travel. The order is that of the chunks' sort keys, never that of arrival, so stages
//! may drop, add and move rows. It holds each timestamp's rows until the frontier has passed it.

use serde::{Deserialize, Serialize};
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::Operator;

use super::stash::{Stash, earliest};
use super::stream::{SampleStream, Time};
use crate::Samples;
use crate::data::SortKey;

/// The rows of one timestamp that has at least one.
pub(super) struct RowCounts {
    pub(super) time: Time,
    pub(super) rows: u64,
    /// The rank of the worker that has each chunk, in order. No chunk is empty.
    pub(super) ranks: Vec<usize>,
    /// This worker's chunks, in order.
    pub(super) own: Vec<Chunk>,
}

pub(super) struct Chunk {
    /// How many chunks come before this one.
    pub(super) index: usize,
    /// How many rows come before this one's.
    pub(super) start: u64,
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

#[derive(Default)]
struct Received {
    own: Vec<Samples>,
    sizes: Vec<ChunkSize>,
}

pub(super) fn count_rows(stream: SampleStream<'_>) -> StreamVec<'_, Time, RowCounts> {
    let rank = stream.scope().index();
    let peers = stream.scope().peers();
    let sizes: StreamVec<Time, (usize, ChunkSize)> = stream.clone().unary(Pipeline, "Count", |_, _| {
        move |input, output| {
            input.for_each(|message, chunks| {
                let sizes =
                    chunks.iter().filter(|chunk| !chunk.is_empty()).map(|chunk| ChunkSize::of(chunk, rank));
                let addressed = sizes.flat_map(|size| (0..peers).map(move |peer| (peer, size)));
                output.session(&message).give_iterator(addressed);
                chunks.clear();
            });
        }
    });

    let to_peer = Exchange::new(|(peer, _): &(usize, ChunkSize)| *peer as u64);
    stream.binary_frontier(sizes, Pipeline, to_peer, "RowCounts", |_, _| {
        let mut stash = Stash::<Received>::new();
        move |(chunks, chunks_frontier), (sizes, sizes_frontier), output| {
            chunks.for_each(|message, chunks| {
                stash.at(&message).own.extend(chunks.drain(..).filter(|chunk| !chunk.is_empty()));
            });
            sizes.for_each(|message, sizes| {
                stash.at(&message).sizes.extend(sizes.drain(..).map(|(_, size)| size))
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
    fn count(mut self, time: Time, rank: usize) -> RowCounts {
        self.sizes.sort_unstable();
        self.own.sort_by_key(|chunk| ChunkSize::of(chunk, rank));
        let mut own = self.own.into_iter();
        let mut counts = RowCounts { time, rows: 0, ranks: Vec::new(), own: Vec::new() };
        for (index, size) in self.sizes.into_iter().enumerate() {
            if size.rank == rank {
                let samples = own.next().expect("each of our sizes has a chunk");
                counts.own.push(Chunk { index, start: counts.rows, samples });
            }
            counts.ranks.push(size.rank);
            counts.rows += size.rows;
        }
        counts
    }
}
