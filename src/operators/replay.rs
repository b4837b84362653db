//! Checks that a resume makes the rows again that the checkpoint was taken among.
//!
//! All workers know the hash of each timestamp that reaches `batch`. A checkpoint has that of the cursor's, which a
//! resume replays. They differ if a stage has lost state of its own, or has changed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use super::control::Control;
use crate::cluster::WorkerContext;
use crate::plan::DataflowSpec;
use crate::state::{Cursor, SectionHash};
use crate::{Error, Result};

const CAUSES: &str = "an operator or a stage has lost state that it keeps outside Flow::state, reads a table outside \
                      Pipeline::join, draws random numbers outside Samples::rngs, or was changed";

pub(super) struct ReplayCheck {
    /// The hashes from the cursor's on, each with its epoch. Credit bounds them.
    recent: RefCell<VecDeque<(u64, SectionHash)>>,
    /// The checkpoint's cursor and hash, until that timestamp has been replayed.
    expected: Cell<Option<(Cursor, SectionHash)>>,
    control: Rc<Control>,
    worker: WorkerContext,
}

impl ReplayCheck {
    pub(super) fn new(spec: &DataflowSpec, worker: &WorkerContext, control: Rc<Control>) -> Self {
        let expected =
            spec.checkpoint().and_then(|saved| Some((saved.state.train.cursor, saved.state.section?)));
        Self { recent: RefCell::default(), expected: Cell::new(expected), control, worker: worker.clone() }
    }

    /// Takes the hash of the next timestamp. The run fails if it shows that rows would be lost or repeated.
    pub(super) fn add(&self, epoch: u64, found: SectionHash) {
        // After a stop, timestamps are only taken up to be declared as untrained.
        if self.control.is_stopped() {
            return;
        }
        let cursor = self.control.state().cursor;
        let mut recent = self.recent.borrow_mut();
        recent.push_back((epoch, found));
        while recent.get(1).is_some_and(|next| starts_by(next, cursor)) {
            recent.pop_front();
        }
        if let Some((cursor, expected)) = self.expected.get()
            && (epoch, found.position + found.rows) > (cursor.epoch, expected.position)
        {
            self.expected.set(None);
            if epoch == cursor.epoch {
                self.worker.supervisor.or_abort(self.compare(cursor, expected, found));
            }
        }
    }

    /// Returns the hash of the timestamp that the cursor is in, if that has come.
    pub(super) fn at(&self, cursor: Cursor) -> Option<SectionHash> {
        let recent = self.recent.borrow();
        let (epoch, hash) = recent.iter().rfind(|entry| starts_by(entry, cursor))?;
        (*epoch == cursor.epoch).then_some(*hash)
    }

    fn compare(&self, cursor: Cursor, expected: SectionHash, found: SectionHash) -> Result<()> {
        let rows_of = |hash: SectionHash| (hash.position, hash.rows, hash.ids);
        let has_other_rows = rows_of(found) != rows_of(expected);
        if has_other_rows && cursor.batched > cursor.batched_before {
            return Err(Error::settings(format!(
                "cannot resume: the stages give other rows in epoch {} than before the checkpoint, so rows would be \
                     lost or repeated; {CAUSES}; mend that, or start a run in another --out with --init-weights",
                cursor.epoch
            )));
        }
        if self.worker.group.rank == 0 && (has_other_rows || found.values != expected.values) {
            let what = if has_other_rows { "rows" } else { "values" };
            self.worker.warnings.raise(format!(
                "the stages give other {what} than before the checkpoint, so the run diverges from one without a stop; {CAUSES}"
            ));
        }
        Ok(())
    }
}

fn starts_by((epoch, hash): &(u64, SectionHash), cursor: Cursor) -> bool {
    (*epoch, hash.position) <= (cursor.epoch, cursor.batched)
}
