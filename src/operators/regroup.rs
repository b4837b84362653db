//! The gate that `shuffle_buffer` and `batch` are built on: it takes up complete timestamps in
//! order, and sends on new ones, numbered from 0 in each epoch, as credit allows.
//!
//! It takes up the next timestamp only when it has nothing to send, and that is what returns
//! credit upstream. So neither a buffer smaller than a batch nor a series of emptied windows stalls.

use std::collections::BTreeMap;
use std::rc::Rc;

use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::ParallelizationContract;
use timely::dataflow::operators::Capability;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;

use super::credit::{Credit, Gates, Outstanding, SourcePosition};
use super::flow::Flow;
use super::stash::{END, earliest, time_of};
use super::stream::Time;
use crate::audit::Ledger;

pub(super) trait Regroup: 'static {
    type In: 'static;
    type Out: 'static;

    /// The gate sends once fewer than this many timestamps are sent and not yet taken up.
    fn ahead(&self) -> usize;

    /// Takes up all input of one timestamp.
    fn take(&mut self, items: Vec<Self::In>, source: SourcePosition);

    /// Whether there is a timestamp to send. `closing` says that the epoch has no more input.
    /// The answer must be the same on all workers.
    fn ready(&self, closing: bool) -> bool;

    /// Returns this worker's part of the next timestamp.
    fn emit(&mut self) -> (Vec<Self::Out>, SourcePosition);

    /// Forgets the epoch, and declares the rows still held as untrained.
    fn reset(&mut self, ledger: &Ledger);
}

pub(super) fn regroup<'scope, R: Regroup>(
    stream: StreamVec<'scope, Time, R::In>,
    pact: impl ParallelizationContract<Time, Vec<R::In>>,
    flow: &Flow<'scope>,
    name: &str,
    first: Time,
    logic: R,
) -> StreamVec<'scope, Time, R::Out> {
    let mut builder = OperatorBuilder::new(name.to_owned(), flow.scope);
    let mut input = builder.new_input(stream, pact);
    // Output times do not follow from input times, so only our capability holds the output back.
    let (mut output, regrouped) = builder.new_output_connection([]);
    let upstream = flow.gates.upstream();
    let outstanding = flow.gates.open(flow.scope.activator_for(builder.operator_info().address));
    let gates = flow.gates.clone();
    let ledger = flow.ledger.clone();
    let burst = flow.burst();

    builder.build(move |mut capabilities| {
        let next = capabilities.pop().map(|capability| capability.delayed(&first));
        let mut gate = Gate {
            logic,
            waiting: BTreeMap::new(),
            next,
            outstanding,
            burst,
            allowed: 0,
            upstream,
            gates,
            ledger,
        };
        move |frontiers| {
            input.for_each(|message, items| gate.waiting.entry(time_of(&message)).or_default().append(items));
            let mut output = output.activate();
            gate.advance(earliest(&frontiers[0]), |time, mut items| output.give(time, &mut items));
        }
    });
    regrouped
}

struct Gate<R: Regroup> {
    logic: R,
    waiting: BTreeMap<Time, Vec<R::In>>,
    /// The capability for the next time to send.
    next: Option<Capability<Time>>,
    outstanding: Outstanding<()>,
    /// Once the gate may send, it goes on for this many timestamps.
    burst: usize,
    /// The timestamps that are left of the burst.
    allowed: usize,
    upstream: Rc<Credit>,
    gates: Rc<Gates>,
    ledger: Ledger,
}

impl<R: Regroup> Gate<R> {
    fn advance(&mut self, open: Time, mut send: impl FnMut(&Capability<Time>, Vec<R::Out>)) {
        if self.gates.stopped_after().is_some() {
            return self.drain(open);
        }
        while let Some(next) = &mut self.next {
            let (epoch, index) = **next;
            let pending = self.waiting.keys().next().map_or(open, |&first| open.min(first));
            self.upstream.grant(pending);
            if self.logic.ready(pending.0 > epoch) {
                if self.outstanding.sizes().len() < self.logic.ahead() {
                    self.allowed = self.burst;
                }
                let Some(rest) = self.allowed.checked_sub(1) else { break };
                self.allowed = rest;
                let (items, source) = self.logic.emit();
                send(next, items);
                self.outstanding.push((epoch, index), (), source);
                next.downgrade(&(epoch, index + 1));
            } else if pending == END {
                self.next = None;
            } else if pending.0 > epoch {
                self.logic.reset(&self.ledger);
                next.downgrade(&(pending.0, 0));
            } else if pending < open {
                self.logic.take(
                    self.waiting.remove(&pending).expect("it was the first key"),
                    self.upstream.source_position(pending),
                );
            } else {
                break;
            }
        }
    }

    /// Keeps the epoch open until the last row on its way here has been declared.
    fn drain(&mut self, open: Time) {
        self.logic.reset(&self.ledger);
        while let Some(first) = self.waiting.first_entry().filter(|first| *first.key() < open) {
            self.logic.take(first.remove(), SourcePosition::default());
            self.logic.reset(&self.ledger);
        }
        if open == END {
            self.next = None;
        }
    }
}
