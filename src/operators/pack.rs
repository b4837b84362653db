//! Packs each window's documents into sequences, in the order of the chunks' sort keys.
//!
//! The workers tell each other their documents' lengths, and all work out the same layout. A sequence is joined on
//! the worker that has its first token, so under concatenation only the edges of blocks travel. Unfinished sequences
//! stay on worker 0 as operator state, and are the first items of the next window. The epoch's last window emits them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::Operator;

use super::flow::{Flow, Wired};
use super::long_rows::warn_about_long_rows;
use super::numbered::numbered;
use super::offload::offload;
use super::row_counts::{Measured, RowCounts, count_and_measure};
use super::stash::{Stash, earliest, time_of};
use super::stream::{SampleStream, Sealed, Time};
use crate::data::{Documents, Packing, Segments};
use crate::device::release_freed_memory;
use crate::order::{Key, emptiest};
use crate::state::KeyedState;
use crate::{Error, Result, Samples};

/// The most sequences that wait for the next window's documents. It shapes the sequences, so it must not change.
const MOST_UNFINISHED: usize = 32;
/// Freed memory is given back at most this often, since its pages must then be faulted in again.
const RELEASE_INTERVAL: Duration = Duration::from_millis(500);
/// The key of the unfinished sequences in the operator's state. Worker 0 owns it.
const UNFINISHED: u64 = 0;

/// Packing, on a stream from [`Flow::partition`] that has not been shuffled.
pub trait Pack<'scope>: Sealed {
    /// Makes sequences as the plan's [`packing`](super::Plan::packing) says. See [`Pipeline::pack`](crate::Pipeline::pack).
    fn pack(self, flow: &Flow<'scope>) -> Self;
}

impl<'scope> Pack<'scope> for SampleStream<'scope> {
    fn pack(self, flow: &Flow<'scope>) -> Self {
        flow.check_order(Wired::Pack, &[Wired::Partition]);
        let missing = || Error::settings("pack needs to know how; call Plan::packing");
        let packing = Arc::new(flow.or_abort(flow.spec.plan.settings.packing.clone().ok_or_else(missing)));
        let state = flow.state::<Bytes>("pack");
        let restored = flow.or_abort(flow.worker.group.broadcast(|| Ok(state.get(UNFINISHED))));
        let restored = restored.as_deref().map(|bytes| bincode::deserialize(bytes).map_err(Error::data));
        let unfinished: Segments = flow.or_abort(restored.transpose()).unwrap_or_default();

        let rank = flow.scope.index();
        let mut layout = Layout { packing: packing.clone(), rank, unfinished: unfinished.sequence_lengths() };
        let measured = measure(self, flow, packing.clone());
        let counts = count_and_measure(measured, move |documents| Measured {
            lengths: Documents::items(documents, &packing),
            ..Measured::default()
        });
        let windows = mark_last_windows(counts, flow, !layout.unfinished.is_empty());
        let parts = offload(windows, "Cut", "pack", move |(counts, is_last)| layout.cut(counts, is_last));

        let mut joiner =
            Joiner { unfinished, state, key: flow.spec.plan.key(), training: flow.is_training() };
        let ledger = flow.ledger();
        let mut released = Instant::now();
        offload(collect_windows(parts), "Join", "join", move |(time, parts)| {
            let sequences = joiner.join(time, parts)?;
            sequences.iter().for_each(|chunk| ledger.packed(chunk));
            // A window passes through the heaps of several threads, each of which would keep its own peak.
            if released.elapsed() >= RELEASE_INTERVAL {
                release_freed_memory();
                released = Instant::now();
            }
            Ok(sequences)
        })
    }
}

/// Decides what is packed of each document, and tells the audit. The documents count as dropped, since sequences replace them.
fn measure<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    packing: Arc<Packing>,
) -> SampleStream<'scope> {
    let ledger = flow.ledger();
    let manifest = flow.spec.plan.manifest.clone();
    let warn = warn_about_long_rows(flow);
    let (name, work) = numbered(flow, "pack", move |samples, name| {
        let none = samples.slice(0, 0);
        let nulls = packing.rows_with_nulls(&samples)?;
        let Some(samples) = ledger.drop_rejected(samples, &nulls)?.pop() else { return Ok(none) };
        let measured = packing.measure(&samples, &manifest)?;
        warn(name, &samples, measured.too_long);
        ledger.packing(&samples, Documents::new(&measured.samples, &packing)?.sums(), &measured.cut);
        let documents = ledger.drop_rejected(measured.samples, &measured.rejected)?.pop().unwrap_or(none);
        ledger.dropped(&documents);
        Ok(documents)
    });
    offload(stream, &name, "measure", work)
}

/// Tells each window whether it is its epoch's last, and adds that one if it has no documents.
fn mark_last_windows<'scope>(
    counts: StreamVec<'scope, Time, RowCounts>,
    flow: &Flow<'scope>,
    has_unfinished: bool,
) -> StreamVec<'scope, Time, (RowCounts, bool)> {
    let plans = flow.plans.clone();
    let last_of = move |epoch| {
        let plan = plans.get(epoch).expect("the plan of packed data waits for no feedback");
        (epoch, plan.windows().saturating_sub(1))
    };
    let mut last = last_of(flow.spec.first_state().cursor.epoch);
    counts.unary_frontier(Pipeline, "LastWindow", |capability, _| {
        let mut stash = Stash::<(RowCounts, bool)>::new();
        if has_unfinished {
            stash.at_capability(capability.delayed(&last)).1 = true;
        }
        move |(input, frontier), output| {
            input.for_each(|message, windows| {
                let (epoch, _) = time_of(&message);
                if epoch != last.0 {
                    last = last_of(epoch);
                }
                stash.at_capability(message.delayed(&last, 0)).1 = true;
                windows.drain(..).for_each(|counts| stash.at(&message).0 = counts);
            });
            while let Some((time, (counts, is_last))) = stash.pop_before(earliest(frontier)) {
                output
                    .session(&time)
                    .give_container(&mut vec![(RowCounts { time: *time, ..counts }, is_last)]);
            }
        }
    })
}

#[derive(Serialize, Deserialize)]
enum Part {
    /// Worker 0 tells itself which sequence each of its unfinished ones goes on in, and which stay unfinished now.
    Unfinished { earlier: Vec<usize>, now: Vec<usize> },
    /// Some segments of the chunk that has this index in the window.
    Segments(usize, Segments),
}

struct Layout {
    packing: Arc<Packing>,
    rank: usize,
    /// The length of each unfinished sequence.
    unfinished: Vec<u64>,
}

impl Layout {
    /// Returns this worker's segments, each with the worker that joins its sequence.
    fn cut(&mut self, window: RowCounts, is_last: bool) -> Result<Vec<(usize, Part)>> {
        let mut items = std::mem::take(&mut self.unfinished);
        let earlier = items.len();
        let mut ranks = vec![0; earlier];
        let mut chunk_starts = Vec::new();
        for (lengths, &rank) in window.lengths.iter().zip(&window.ranks) {
            chunk_starts.push(items.len());
            items.extend(lengths);
            ranks.resize(items.len(), rank);
        }
        chunk_starts.push(items.len());
        let pieces = self.packing.layout(&items);

        let mut owners = Vec::new();
        for piece in &pieces {
            if piece.sequence == owners.len() {
                owners.push(ranks[piece.item]);
            }
        }
        let most = if is_last { 0 } else { MOST_UNFINISHED };
        let (now, lengths): (Vec<_>, _) = emptiest(&pieces, self.packing.length, most).into_iter().unzip();
        self.unfinished = lengths;
        now.iter().for_each(|&sequence| owners[sequence] = 0);

        let mut parts = Vec::new();
        if self.rank == 0 {
            let earlier = pieces[..earlier].iter().map(|piece| piece.sequence).collect();
            parts.push((0, Part::Unfinished { earlier, now }));
        }
        for chunk in &window.own {
            let [first, end] = [0, 1]
                .map(|next| pieces.partition_point(|piece| piece.item < chunk_starts[chunk.index + next]));
            let mut documents = Documents::new(&chunk.samples, &self.packing)?;
            let mut sizes = BTreeMap::<_, (usize, u64)>::new();
            for piece in &pieces[first..end] {
                let (count, tokens) = sizes.entry(owners[piece.sequence]).or_default();
                *count += 1;
                *tokens += piece.len;
            }
            let mut by_owner: BTreeMap<_, _> = sizes
                .into_iter()
                .map(|(owner, (count, tokens))| (owner, documents.room_for(count, tokens)))
                .collect();
            for piece in &pieces[first..end] {
                documents.take(
                    piece.len,
                    piece.sequence,
                    by_owner.entry(owners[piece.sequence]).or_default(),
                );
            }
            parts.extend(
                by_owner.into_iter().map(|(owner, segments)| (owner, Part::Segments(chunk.index, segments))),
            );
        }
        Ok(parts)
    }
}

/// Sends the parts to their workers, and hands on each window once it is complete.
fn collect_windows(parts: StreamVec<'_, Time, (usize, Part)>) -> StreamVec<'_, Time, (Time, Vec<Part>)> {
    let to_owner = Exchange::new(|(owner, _): &(usize, Part)| *owner as u64);
    parts.unary_frontier(to_owner, "Segments", |_, _| {
        let mut stash = Stash::<Vec<Part>>::new();
        move |(input, frontier), output| {
            input.for_each(|message, parts| stash.at(&message).extend(parts.drain(..).map(|(_, part)| part)));
            while let Some((time, parts)) = stash.pop_before(earliest(frontier)) {
                output.session(&time).give_container(&mut vec![(*time, parts)]);
            }
        }
    })
}

struct Joiner {
    /// Only worker 0 uses these.
    unfinished: Segments,
    state: KeyedState<Bytes>,
    key: Key,
    training: bool,
}

impl Joiner {
    fn join(&mut self, time @ (epoch, window): Time, parts: Vec<Part>) -> Result<Vec<Samples>> {
        let mut unfinished = None;
        let mut chunks = Vec::new();
        for part in parts {
            match part {
                Part::Unfinished { earlier, now } => {
                    self.unfinished.renumber(&earlier);
                    chunks.push((None, std::mem::take(&mut self.unfinished)));
                    unfinished = Some(now);
                }
                Part::Segments(index, segments) => chunks.push((Some(index), segments)),
            }
        }
        chunks.sort_by_key(|(index, _)| *index);
        let chunks: Vec<_> = chunks.into_iter().map(|(_, segments)| segments).collect();
        let (sequences, rest) =
            Segments::join(&chunks, unfinished.as_deref().unwrap_or_default(), |records, sort_key| {
                let mut samples = Samples::new(records, 0, sort_key, epoch, self.key);
                samples.training = self.training;
                samples.lineage.window = window;
                samples
            })?;
        if unfinished.is_some() {
            self.state.insert(
                time,
                UNFINISHED,
                bincode::serialize(&rest).expect("segments are plain values").into(),
            );
            self.unfinished = rest;
        }
        Ok(sequences)
    }
}
