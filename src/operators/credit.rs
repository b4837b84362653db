//! Backpressure, which Timely lacks.
//!
//! `partition`, `shuffle_buffer` and `batch` are gates: each sends only a few timestamps more than
//! the next has taken up. All workers see the same timestamps and take each step together, so
//! credit never has to leave the worker. For the same reason, a timestamp's [`SourcePosition`] can be
//! handed from gate to gate beside the dataflow.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use timely::scheduling::Activator;

use super::stream::Time;
use crate::state::Cursor;

/// A worker's gates, and whether a stop has closed them.
#[derive(Default)]
pub(super) struct Gates {
    gates: RefCell<Vec<Rc<Credit>>>,
    stopped_after: Cell<Option<u64>>,
    stopped: Arc<AtomicBool>,
    /// The number of operators so far that may drop or add rows.
    row_changers: Cell<usize>,
    /// The number of those operators that come before the shuffle.
    pub(super) row_changers_before_shuffle: Cell<Option<usize>>,
    /// On a resume, the position up to which the shuffle need not hand on its first window.
    pub(super) skip_to: Cell<u64>,
    /// An operator with state comes after the shuffle, so a resume must not skip any of that window.
    pub(super) replays_whole_window: Cell<bool>,
}

/// Where in the source a timestamp's rows are.
#[derive(Clone, Copy, Default)]
pub(super) struct SourcePosition {
    /// How many of the epoch's source rows are used up before the timestamp.
    pub(super) rows_before: f64,
    /// How many are used up after it.
    pub(super) rows_after: f64,
    /// How many the whole epoch has.
    pub(super) epoch_rows: u64,
    /// The number that the shuffle has given the first section of the cursor's window.
    pub(super) first_section: u64,
    /// Each gate fills in more of the cursor.
    pub(super) cursor: Cursor,
}

impl SourcePosition {
    /// Returns the source rows that are used up at `position`, if the timestamp's rows have `positions`.
    pub(super) fn rows_at(&self, positions: &Range<u64>, position: u64) -> f64 {
        let fraction = (position - positions.start) as f64 / (positions.end - positions.start) as f64;
        self.rows_before + (self.rows_after - self.rows_before) * fraction
    }
}

/// How far one gate's output has been taken up.
pub(super) struct Credit {
    taken_before: Cell<Time>,
    gate: Activator,
    sources: RefCell<BTreeMap<Time, SourcePosition>>,
}

/// What a gate has sent and not yet had credit for, with the size of each timestamp.
pub(super) struct Outstanding<S> {
    credit: Rc<Credit>,
    sent: VecDeque<(Time, S)>,
}

impl Gates {
    /// Adds a gate after those there are.
    pub(super) fn open<S>(&self, gate: Activator) -> Outstanding<S> {
        let credit = Rc::new(Credit { taken_before: Cell::new((0, 0)), gate, sources: RefCell::default() });
        self.gates.borrow_mut().push(credit.clone());
        Outstanding { credit, sent: VecDeque::new() }
    }

    /// Returns the newest gate's credit, for the operator that takes up its output.
    pub(super) fn upstream(&self) -> Rc<Credit> {
        self.gates.borrow().last().expect("partition comes first").clone()
    }

    /// Makes every gate give up what it holds. Only the first `epochs` will be audited.
    pub(super) fn stop(&self, epochs: u64) {
        self.stopped_after.set(Some(epochs));
        self.stopped.store(true, Relaxed);
        self.gates.borrow().iter().for_each(|credit| credit.gate.activate());
    }

    /// Returns the epochs that the run had begun when it was stopped, if it was.
    pub(super) fn stopped_after(&self) -> Option<u64> {
        self.stopped_after.get()
    }

    /// Notes that some operator may drop or add rows.
    pub(super) fn note_row_changer(&self) {
        self.row_changers.set(self.row_changers() + 1);
    }

    pub(super) fn rows_may_change(&self) -> bool {
        self.row_changers() > 0
    }

    pub(super) fn row_changers(&self) -> usize {
        self.row_changers.get()
    }

    /// Returns a flag that tells other threads of a stop.
    pub(super) fn stop_flag(&self) -> Arc<AtomicBool> {
        self.stopped.clone()
    }
}

impl Credit {
    /// Notes that everything before `time` has been taken up.
    pub(super) fn grant(&self, time: Time) {
        if self.taken_before.replace(time) != time {
            let mut sources = self.sources.borrow_mut();
            while sources.range(..=time).nth(1).is_some() {
                sources.pop_first();
            }
            self.gate.activate();
        }
    }

    /// Returns the position of `time`, or of the last time before it if an operator has made that one up.
    pub(super) fn source_position(&self, time: Time) -> SourcePosition {
        self.sources.borrow().range(..=time).next_back().map(|(_, source)| *source).unwrap_or_default()
    }
}

impl<S> Outstanding<S> {
    pub(super) fn push(&mut self, time: Time, size: S, source: SourcePosition) {
        self.credit.sources.borrow_mut().insert(time, source);
        self.sent.push_back((time, size));
    }

    pub(super) fn sizes(&mut self) -> impl ExactSizeIterator<Item = &S> + Clone {
        let taken_before = self.credit.taken_before.get();
        self.sent.retain(|(time, _)| *time >= taken_before);
        self.sent.iter().map(|(_, size)| size)
    }
}
