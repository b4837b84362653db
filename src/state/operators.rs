//! The state that operators keep from one window to the next.
//!
//! Operators run ahead of training, so each change has its time. A checkpoint takes the state as it was before the
//! cursor's window, which a resume replays. Values have keys, so they can be dealt to any number of workers.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::position::Cursor;

/// One operator's values on one worker. The worker `key % workers` owns a key.
#[derive(Clone)]
pub(crate) struct KeyedState(Option<Arc<Mutex<Log>>>);

struct Log {
    /// The values before the cursor's window.
    settled: BTreeMap<u64, Bytes>,
    /// The later changes in order, each with its epoch and window. Credit bounds them.
    changes: VecDeque<((u64, u64), u64, Bytes)>,
}

/// The state of all of a worker's operators, by name.
#[derive(Default)]
pub(crate) struct OperatorStates(Mutex<BTreeMap<&'static str, Arc<Mutex<Log>>>>);

impl KeyedState {
    /// The state of a dataflow that takes no checkpoints.
    pub(crate) const UNSAVED: Self = Self(None);

    /// Sets the value that `key` has once the operator has taken up the epoch and window `time`.
    pub(crate) fn set(&self, time: (u64, u64), key: u64, value: impl FnOnce() -> Bytes) {
        if let Some(log) = &self.0 {
            log.lock().unwrap().changes.push_back((time, key, value()));
        }
    }
}

impl OperatorStates {
    /// Adds an operator, which starts with the values that this worker owns.
    pub(crate) fn add(&self, name: &'static str, values: BTreeMap<u64, Bytes>) -> KeyedState {
        let log = Arc::new(Mutex::new(Log { settled: values, changes: VecDeque::new() }));
        self.0.lock().unwrap().insert(name, log.clone());
        KeyedState(Some(log))
    }

    /// Settles the changes of the windows before the cursor's, which every operator has passed.
    pub(crate) fn advance_to(&self, cursor: Cursor) {
        for log in self.0.lock().unwrap().values() {
            let Log { settled, changes } = &mut *log.lock().unwrap();
            let passed = changes.partition_point(|(time, ..)| *time < (cursor.epoch, cursor.window));
            settled.extend(changes.drain(..passed).map(|(_, key, value)| (key, value)));
        }
    }

    /// Returns each operator's values before the cursor's window.
    pub(crate) fn snapshot(&self, cursor: Cursor) -> BTreeMap<String, BTreeMap<u64, Bytes>> {
        self.advance_to(cursor);
        let logs = self.0.lock().unwrap();
        logs.iter().map(|(name, log)| ((*name).to_owned(), log.lock().unwrap().settled.clone())).collect()
    }
}
