//! Cuts the epoch's rows into batches, and batches into micro-batches.
//!
//! Order follows the chunks' sort keys, never arrival. Leftover rows carry over to the next timestamp,
//! and only the epoch's last batch is short. It emits each micro-batch that has rows at (epoch, step),
//! on the worker that trains it. It holds at most a batch besides the timestamp last taken up.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::Operator;

use super::credit::SourcePosition;
use super::flow::{Flow, Wired};
use super::regroup::{Regroup, regroup};
use super::replay::ReplayCheck;
use super::row_counts::{Measured, RowCounts, count_and_measure};
use super::stash::{Stash, earliest};
use super::stream::{SampleStream, Sealed, Time};
use crate::audit::Ledger;
use crate::data::SortKey;
use crate::order::{BatchLayout, cut_by_length};
use crate::plan::Purpose;
use crate::state::{Cursor, SectionHash};
use crate::{Result, Samples};

/// Batching, on a stream from `shuffle_buffer` or [`Flow::partition`].
pub trait Batch<'scope>: Sealed {
    /// Cuts batches of the plan's [`batch_size`](super::Plan::batch_size) rows or
    /// [`batch_tokens`](super::Plan::batch_tokens), over all workers.
    fn batch(self, flow: &Flow<'scope>) -> Self;
}

impl<'scope> Batch<'scope> for SampleStream<'scope> {
    fn batch(self, flow: &Flow<'scope>) -> Self {
        flow.check_order(Wired::Batch, &[Wired::Partition, Wired::Pack, Wired::ShuffleBuffer]);
        let plan = &flow.spec.plan;
        let from = flow.spec.first_state().cursor;
        // Where no stage between them changes the count, the shuffle's positions are ours.
        if flow.gates.row_changers_before_shuffle.get() == Some(flow.gates.row_changers())
            && !flow.gates.replays_whole_window.get()
        {
            flow.gates.skip_to.set(from.batched / plan.section_rows() * plan.section_rows());
        }
        let budget = plan.settings.batch_tokens.as_ref().map(|(_, tokens)| *tokens);
        if budget.is_some() {
            flow.gates.note_row_changer();
        }
        let batches =
            if budget.is_some() { from.batches } else { from.batched.div_ceil(plan.settings.batch_size) };
        let predicts = matches!(flow.spec.purpose, Purpose::Predict { .. });
        let spot_checks = flow.spec.has_driver && flow.has_user_code.get();
        let batcher = Batcher {
            replay: spot_checks.then(|| flow.replay.clone()),
            budget,
            // Predictions are written in the order of the micro-batches, which must stay that of the data.
            sorts: plan.settings.micro_batches_by_length.is_some() && !predicts,
            lengths: VecDeque::new(),
            tokens: 0,
            batches,
            layout: plan.batch_layout(flow.scope.peers()),
            prefetch: plan.settings.prefetch as usize,
            sent: from.batched,
            taken: from.batched_before.max(flow.gates.skip_to.get()),
            own: VecDeque::new(),
            sources: VecDeque::new(),
            window: Some((from.window, from.batched_before)),
        };
        let chunks =
            regroup(count(self, flow, spot_checks), Pipeline, flow, "Batch", (from.epoch, batches), batcher);

        let supervisor = flow.worker.supervisor.clone();
        let to_trainer = Exchange::new(|(worker, _): &(usize, Samples)| *worker as u64);
        chunks.unary_frontier(to_trainer, "Assemble", |_, _| {
            let mut stash = Stash::<Vec<Samples>>::new();
            move |(input, frontier), output| {
                input.for_each(|message, chunks| {
                    stash.at(&message).extend(chunks.drain(..).map(|(_, one)| one))
                });
                while let Some((time, chunks)) = stash.pop_before(earliest(frontier)) {
                    output.session(&time).give_container(&mut supervisor.or_abort(assemble(chunks)));
                }
            }
        })
    }
}

/// An empty row counts as one item, so that a budget bounds the rows too.
fn count<'scope>(
    stream: SampleStream<'scope>,
    flow: &Flow<'scope>,
    spot_checks: bool,
) -> StreamVec<'scope, Time, RowCounts> {
    let column = flow.spec.plan.settings.length_column().cloned();
    let measure = move |samples: &Samples| -> Result<Measured> {
        let lengths = column.as_ref().map(|column| samples.lengths(column)).transpose()?;
        Ok(Measured {
            lengths: lengths.into_iter().flatten().map(|length| length.max(1) as u64).collect(),
            spot_check: if spot_checks { samples.spot_check()? } else { [0; 2] },
        })
    };
    let supervisor = flow.worker.supervisor.clone();
    let manifest = flow.spec.plan.manifest.clone();
    count_and_measure(stream, move |samples| {
        supervisor.or_abort(measure(samples).map_err(|error| manifest.locate(error).within("batch")))
    })
}

fn assemble(mut chunks: Vec<Samples>) -> Result<Vec<Samples>> {
    chunks.sort_by_key(|chunk| chunk.sort_key);
    let micro_batches = chunks.chunk_by(|left, right| left.sort_key.part == right.sort_key.part);
    micro_batches.map(|chunks| Samples::concat(&chunks.iter().collect::<Vec<_>>())).collect()
}

struct Batcher {
    replay: Option<Rc<ReplayCheck>>,
    layout: BatchLayout,
    /// The most tokens in a batch, which then has any number of rows.
    budget: Option<u64>,
    /// Whether micro-batches are cut by length.
    sorts: bool,
    prefetch: usize,
    /// The length of each row of all workers that is taken up and not yet sent, if lengths are measured.
    lengths: VecDeque<u64>,
    /// The sum of those lengths.
    tokens: u64,
    /// The epoch's batches that have been sent.
    batches: u64,
    /// The epoch's rows that have been sent, over all workers.
    sent: u64,
    /// The epoch's rows that have been taken up. A resume starts with more sent than taken up, and
    /// throws the difference away.
    taken: u64,
    /// This worker's rows that are taken up and not yet sent. Each chunk has its first position.
    own: VecDeque<(u64, Samples)>,
    /// The positions of each input timestamp that has unsent rows.
    sources: VecDeque<(Range<u64>, SourcePosition)>,
    /// The last window seen, and its first position.
    window: Option<(u64, u64)>,
}

impl Batcher {
    /// Returns the source rows that are used up at an unsent position, and the position of its timestamp.
    fn locate(&mut self, position: u64) -> (f64, SourcePosition) {
        while self.sources.len() > 1 && self.sources[0].0.end <= position {
            self.sources.pop_front();
        }
        let (positions, source) = &self.sources[0];
        (source.rows_at(positions, position), *source)
    }

    /// Returns the rows of the next batch. A row that exceeds the budget is a batch by itself.
    fn next_rows(&self) -> u64 {
        let Some(budget) = self.budget else { return self.layout.batch_rows.min(self.taken - self.sent) };
        let mut tokens = 0;
        let fitting = self.lengths.iter().take_while(|&&length| {
            tokens += length;
            tokens <= budget
        });
        fitting.count().max(1) as u64
    }
}

impl Regroup for Batcher {
    type In = RowCounts;
    type Out = (usize, Samples);

    /// The batch that is being trained counts too.
    fn ahead(&self) -> usize {
        self.prefetch + 1
    }

    fn take(&mut self, inputs: Vec<RowCounts>, mut source: SourcePosition) {
        let batched_before = match self.window {
            Some((window, first)) if window == source.cursor.window => first,
            _ => self.taken,
        };
        self.window = Some((source.cursor.window, batched_before));
        source.cursor.batched_before = batched_before;
        for counts in inputs {
            if let Some(replay) = &self.replay {
                let [ids, values] = counts.spot_check;
                replay
                    .add(counts.time.0, SectionHash { position: self.taken, rows: counts.rows, ids, values });
            }
            for length in
                counts.lengths.into_iter().flatten().skip(self.sent.saturating_sub(self.taken) as usize)
            {
                self.lengths.push_back(length);
                self.tokens += length;
            }
            for chunk in counts.own {
                let position = self.taken + chunk.ranges[0].start;
                let len = chunk.samples.len();
                let trained = self.sent.saturating_sub(position) as usize;
                if trained < len {
                    self.own
                        .push_back((position + trained as u64, chunk.samples.slice(trained, len - trained)));
                }
            }
            self.sources.push_back((self.taken..self.taken + counts.rows, source));
            self.taken += counts.rows;
        }
    }

    /// A full batch waits for one more row, so that it is known whether it ends the epoch.
    fn ready(&self, closing: bool) -> bool {
        match self.budget {
            _ if closing => self.taken > self.sent,
            Some(budget) => self.tokens > budget && self.lengths.len() > 1,
            None => self.taken > self.sent + self.layout.batch_rows,
        }
    }

    fn emit(&mut self) -> (Vec<Self::Out>, SourcePosition) {
        let start = self.sent;
        let rows = self.next_rows();
        self.sent += rows;
        self.batches += 1;
        let lengths: Vec<_> = self.lengths.drain(..self.lengths.len().min(rows as usize)).collect();
        self.tokens -= lengths.iter().sum::<u64>();
        let places = self.sorts.then(|| cut_by_length(&lengths, self.layout.micro_batches));
        let (rows_before, _) = self.locate(start);
        let (rows_after, source) = self.locate(self.sent);
        let cursor = Cursor {
            batched: self.sent,
            batches: self.batches,
            ends_epoch: self.sent == self.taken,
            ..source.cursor
        };

        let mut chunks = Vec::new();
        while self.own.front().is_some_and(|(position, _)| *position < start + rows) {
            let (position, mut chunk) = self.own.pop_front().expect("there is a front");
            let row = position - start;
            let (micro_batch, offset) = places
                .as_ref()
                .map_or((self.layout.micro_batch_of(rows, row), row), |places| places[row as usize]);
            let fitting =
                if self.sorts { 1 } else { (self.layout.micro_batch(rows, micro_batch).end - row) as usize };
            if fitting < chunk.len() {
                self.own.push_front((position + fitting as u64, chunk.slice(fitting, chunk.len() - fitting)));
                chunk = chunk.slice(0, fitting);
            }
            chunk.sort_key = SortKey { part: micro_batch, offset };
            chunk.batch = Some(self.batches - 1);
            chunks.push((self.layout.worker_of(micro_batch), chunk));
        }
        (chunks, SourcePosition { rows_before, rows_after, cursor, ..source })
    }

    fn reset(&mut self, ledger: &Ledger) {
        self.own.drain(..).for_each(|(_, samples)| ledger.untrained(&samples));
        self.sources.clear();
        self.lengths.clear();
        self.tokens = 0;
        self.batches = 0;
        self.sent = 0;
        self.taken = 0;
        self.window = None;
    }
}
