//! Tells every worker what rows all workers have at a timestamp, once it is complete.
//!
//! Only counts travel. The order is that of the runs' places, never that of arrival, so stages
//! may drop, add and move rows. Holds each timestamp's rows until the frontier has passed it.

use serde::{Deserialize, Serialize};
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::Operator;

use super::stash::{Stash, earliest};
use super::{SampleStream, Time};
use crate::Samples;
use crate::data::SortKey;

/// One timestamp with at least one row.
pub(super) struct Census {
    pub(super) time: Time,
    pub(super) rows: u64,
    /// The worker that has each run, in order. None is empty.
    pub(super) holders: Vec<usize>,
    /// This worker's runs, in order.
    pub(super) own: Vec<Run>,
}

#[derive(Clone)]
pub(super) struct Run {
    /// How many runs come before this one.
    pub(super) rank: usize,
    /// How many rows come before this one's.
    pub(super) start: u64,
    pub(super) samples: Samples,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Entry {
    sort_key: SortKey,
    /// Orders the parts of a run that an operator has split.
    first_id: u64,
    rows: u64,
    holder: usize,
}

impl Entry {
    fn of(samples: &Samples, holder: usize) -> Self {
        Self { sort_key: samples.sort_key, first_id: samples.ids()[0], rows: samples.len() as u64, holder }
    }
}

pub(super) fn census(stream: SampleStream<'_>) -> StreamVec<'_, Time, Census> {
    let (index, peers) = (stream.scope().index(), stream.scope().peers());
    let entries: StreamVec<Time, (usize, Entry)> = stream.clone().unary(Pipeline, "Count", |_, _| {
        move |input, output| {
            input.for_each(|message, runs| {
                let entries = runs.iter().filter(|run| !run.is_empty()).map(|run| Entry::of(run, index));
                let addressed = entries.flat_map(|entry| (0..peers).map(move |peer| (peer, entry)));
                output.session(&message).give_iterator(addressed);
                runs.clear();
            });
        }
    });

    let to_peer = Exchange::new(|(peer, _): &(usize, Entry)| *peer as u64);
    stream.binary_frontier(entries, Pipeline, to_peer, "Census", |_, _| {
        let mut stash = Stash::<(Vec<Samples>, Vec<Entry>)>::new();
        move |(runs, runs_frontier), (entries, entries_frontier), output| {
            runs.for_each(|message, runs| {
                stash.at(&message).0.extend(runs.drain(..).filter(|run| !run.is_empty()));
            });
            entries.for_each(|message, entries| {
                stash.at(&message).1.extend(entries.drain(..).map(|(_, entry)| entry));
            });
            let open = earliest(runs_frontier).min(earliest(entries_frontier));
            while let Some((time, (runs, entries))) = stash.pop_if(|time, _| time < open) {
                if !entries.is_empty() {
                    output.session(&time).give_container(&mut vec![tally(*time, index, runs, entries)]);
                }
            }
        }
    })
}

fn tally(time: Time, index: usize, mut runs: Vec<Samples>, mut entries: Vec<Entry>) -> Census {
    entries.sort_unstable();
    runs.sort_by_key(|run| Entry::of(run, index));
    let mut runs = runs.into_iter();
    let mut census = Census { time, rows: 0, holders: Vec::new(), own: Vec::new() };
    for (rank, entry) in entries.into_iter().enumerate() {
        if entry.holder == index {
            let samples = runs.next().expect("each of our entries has a run");
            census.own.push(Run { rank, start: census.rows, samples });
        }
        census.holders.push(entry.holder);
        census.rows += entry.rows;
    }
    census
}
