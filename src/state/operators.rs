//! The state of all of a worker's operators, and the time from which a resume would replay each.
//!
//! Operators run ahead of training, so a checkpoint takes each state as it was before that time.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use super::position::Cursor;
use super::saved_values::SavedValues;
use crate::{Error, Result};

/// What the second part of an operator's timestamps counts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TimeUnit {
    Windows,
    Sections,
    Steps,
}

thread_local! {
    /// The unit of the times that `process_by_key` is handing to its function.
    static RUNNING: Cell<Option<TimeUnit>> = const { Cell::new(None) };
}

impl TimeUnit {
    /// Runs `work`, in which only states of this unit may change.
    pub(crate) fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        let before = RUNNING.replace(Some(self));
        let result = work();
        RUNNING.set(before);
        result
    }

    pub(super) fn may_change(self) -> bool {
        RUNNING.get().is_none_or(|running| running == self)
    }
}

/// Something of an operator's that checkpoints hold.
pub(crate) trait Checkpointed {
    /// Notes that no resume will replay a time before `replayed`.
    fn settle(&self, replayed: (u64, u64));

    /// Returns what a resume from the settled time needs.
    fn save(&self) -> bincode::Result<SavedValues>;
}

type Registered = (TimeUnit, Arc<dyn Checkpointed>);

#[derive(Default)]
pub(crate) struct OperatorStates {
    by_name: RefCell<BTreeMap<String, Registered>>,
    /// The time of the first section of the last step's window. Each dataflow numbers its sections anew.
    first_section: Cell<(u64, u64)>,
    pub(crate) types: RefCell<BTreeMap<String, String>>,
}

impl OperatorStates {
    pub(crate) fn add(&self, name: &str, unit: TimeUnit, state: Arc<dyn Checkpointed>) -> Result<()> {
        match self.by_name.borrow_mut().insert(name.to_owned(), (unit, state)) {
            Some(_) => Err(Error::user(format!("two states are called {name:?}; give each its own name"))),
            None => Ok(()),
        }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.by_name.borrow().contains_key(name)
    }

    /// Notes the cursor that a step has left, and the first section of that cursor's window.
    pub(crate) fn step_ended(&self, cursor: Cursor, first_section: u64) {
        self.first_section.set((cursor.epoch, first_section));
        self.settle(cursor);
    }

    /// Returns what each operator needs for a resume from the cursor.
    pub(crate) fn snapshot(&self, cursor: Cursor) -> Result<BTreeMap<String, SavedValues>> {
        self.settle(cursor);
        let save = |(name, (_, state)): (&String, &Registered)| match state.save() {
            Ok(values) => Ok((name.clone(), values)),
            Err(cause) => Err(Error::user(format!(
                "cannot save the state {name:?} ({cause}); use values that bincode can encode"
            ))),
        };
        self.by_name.borrow().iter().map(save).collect()
    }

    fn settle(&self, cursor: Cursor) {
        for (unit, state) in self.by_name.borrow().values() {
            state.settle(match unit {
                TimeUnit::Windows => (cursor.epoch, cursor.window),
                TimeUnit::Sections => self.first_section.get().max((cursor.epoch, 0)),
                TimeUnit::Steps => (cursor.epoch, cursor.batches),
            });
        }
    }
}
