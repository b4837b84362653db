//! Backpressure, which Timely lacks.
//!
//! `partition`, `shuffle_buffer` and `batch` are gates: each sends only a few timestamps more than
//! the next has taken up. All workers see the same timestamps and take each step together, so
//! credit never has to leave the worker. For the same reason, what a timestamp stands for can be
//! handed from gate to gate beside the dataflow, as a [`Mark`].

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use timely::scheduling::Activator;

use super::Time;
use super::checkpoint::Cursor;

/// A worker's gates, and whether a stop has closed them.
#[derive(Default)]
pub(super) struct Gates {
    gates: RefCell<Vec<Rc<Credit>>>,
    stopped_after: Cell<Option<u64>>,
    stopped: Arc<AtomicBool>,
    /// The operators so far that may drop or add rows.
    changers: Cell<usize>,
    /// That count where the shuffle is.
    pub(super) changers_before_shuffle: Cell<Option<usize>>,
    /// On a resume, the position up to which the shuffle need not hand on its first window.
    pub(super) trained_rounds: Cell<u64>,
}

/// What a timestamp stands for. Each gate fills in more of the cursor.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    /// How many of the epoch's source rows are used up before it, and after it.
    pub(super) source: (f64, f64),
    pub(super) cursor: Cursor,
}

impl Mark {
    /// The source rows used up at `position`, if the timestamp's rows have `positions`.
    pub(super) fn source_at(&self, positions: &Range<u64>, position: u64) -> f64 {
        let fraction = (position - positions.start) as f64 / (positions.end - positions.start) as f64;
        self.source.0 + (self.source.1 - self.source.0) * fraction
    }
}

/// How far one gate's output has been taken up.
pub(super) struct Credit {
    taken_before: Cell<Time>,
    gate: Activator,
    marks: RefCell<BTreeMap<Time, Mark>>,
}

/// What a gate has sent and not yet had credit for, with the size of each timestamp.
pub(super) struct Outstanding<S> {
    credit: Rc<Credit>,
    sent: VecDeque<(Time, S)>,
}

impl Gates {
    /// Adds a gate after those there are.
    pub(super) fn open<S>(&self, gate: Activator) -> Outstanding<S> {
        let credit = Rc::new(Credit { taken_before: Cell::new((0, 0)), gate, marks: RefCell::default() });
        self.gates.borrow_mut().push(credit.clone());
        Outstanding { credit, sent: VecDeque::new() }
    }

    /// The newest gate's credit, for the operator that takes up its output.
    pub(super) fn upstream(&self) -> Rc<Credit> {
        self.gates.borrow().last().expect("partition comes first").clone()
    }

    /// Has every gate give up what it holds. Only the first `epochs` will be audited.
    pub(super) fn stop(&self, epochs: u64) {
        self.stopped_after.set(Some(epochs));
        self.stopped.store(true, Relaxed);
        self.gates.borrow().iter().for_each(|credit| credit.gate.activate());
    }

    /// The epochs that the run had begun when it was stopped.
    pub(super) fn stopped_after(&self) -> Option<u64> {
        self.stopped_after.get()
    }

    /// Notes that some operator may drop or add rows.
    pub(super) fn expect_changes(&self) {
        self.changers.set(self.changers() + 1);
    }

    pub(super) fn rows_may_change(&self) -> bool {
        self.changers() > 0
    }

    pub(super) fn changers(&self) -> usize {
        self.changers.get()
    }

    /// Set on a stop, for other threads.
    pub(super) fn stop_flag(&self) -> Arc<AtomicBool> {
        self.stopped.clone()
    }
}

impl Credit {
    /// Everything before `time` has been taken up.
    pub(super) fn grant(&self, time: Time) {
        if self.taken_before.replace(time) != time {
            let mut marks = self.marks.borrow_mut();
            while marks.range(..=time).nth(1).is_some() {
                marks.pop_first();
            }
            self.gate.activate();
        }
    }

    /// That of `time`, or of the last before it if an operator has made the time up.
    pub(super) fn mark(&self, time: Time) -> Mark {
        self.marks.borrow().range(..=time).next_back().map(|(_, mark)| *mark).unwrap_or_default()
    }
}

impl<S> Outstanding<S> {
    pub(super) fn push(&mut self, time: Time, size: S, mark: Mark) {
        self.credit.marks.borrow_mut().insert(time, mark);
        self.sent.push_back((time, size));
    }

    pub(super) fn sizes(&mut self) -> impl ExactSizeIterator<Item = &S> + Clone {
        let taken_before = self.credit.taken_before.get();
        self.sent.retain(|(time, _)| *time >= taken_before);
        self.sent.iter().map(|(_, size)| size)
    }
}
